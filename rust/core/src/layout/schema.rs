//! What a column holds, whatever the format that stores it.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// NumPy 1's limit.
pub const MAX_DIMENSIONS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dtype {
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F16,
    F32,
    F64,
    Bool,
    C64,
    C128,
}

impl Dtype {
    pub const ALL: [Self; 14] = {
        use Dtype::*;
        [U8, U16, U32, U64, I8, I16, I32, I64, F16, F32, F64, Bool, C64, C128]
    };

    /// NumPy's name for it.
    pub fn name(self) -> &'static str {
        const NAMES: [&str; 14] = [
            "uint8",
            "uint16",
            "uint32",
            "uint64",
            "int8",
            "int16",
            "int32",
            "int64",
            "float16",
            "float32",
            "float64",
            "bool",
            "complex64",
            "complex128",
        ];
        NAMES[self as usize]
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.name() == name)
    }

    /// Whether the core can convert it to `wider`, which then holds every value.
    pub fn widens_to(self, wider: Self) -> bool {
        let is_integer = self as usize <= Self::I64 as usize;
        self == wider
            || is_integer && matches!(wider, Self::I32 | Self::I64) && self.bytes() < wider.bytes()
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::Bool => 1,
            Self::U16 | Self::I16 | Self::F16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 | Self::C64 => 8,
            Self::C128 => 16,
        }
    }
}

/// The element type and shape of a C-order array.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ArrayType {
    pub dtype: Dtype,
    pub shape: SmallVec<[usize; 4]>,
}

impl ArrayType {
    /// `None` on overflow.
    pub fn bytes(&self) -> Option<usize> {
        self.shape.iter().try_fold(self.dtype.bytes(), |bytes, &len| bytes.checked_mul(len))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// An `i64` that becomes a Python `int`.
    Int,
    /// An `f64` that becomes a Python `float`.
    Float,
    Bool,
    Scalar(Dtype),
    FixedArray(ArrayType),
    /// Each value states its shape, and its element type unless that is given here.
    Array(Option<Dtype>),
    Text,
    Bytes,
    /// Bytes for the caller to decode, by the column's `encoding`.
    Encoded,
    /// Every value is tagged.
    Any,
}

impl Kind {
    /// Of every value.
    pub fn dtype(&self) -> Option<Dtype> {
        match self {
            Self::Int => Some(Dtype::I64),
            Self::Float => Some(Dtype::F64),
            Self::Bool => Some(Dtype::Bool),
            Self::Scalar(dtype) | Self::FixedArray(ArrayType { dtype, .. }) => Some(*dtype),
            Self::Array(dtype) => *dtype,
            Self::Text | Self::Bytes | Self::Encoded | Self::Any => None,
        }
    }
}

/// What comes before the elements of an array whose shape varies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Framing {
    /// Nothing: it has one axis.
    Bare,
    Mds,
    Npy,
    LitDataNumpy,
    LitDataTensor,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    /// The format's own name for the type.
    pub encoding: String,
    pub kind: Kind,
    /// The size of every value, if they all have one.
    pub fixed_bytes: Option<usize>,
    pub framing: Framing,
}

impl Column {
    /// The encoding has MDS's name where there is one, so that such columns mix.
    pub fn of(name: &str, kind: Kind) -> Self {
        let encoding = match &kind {
            Kind::Int => "int".into(),
            Kind::Float => "float".into(),
            Kind::Bool => "bool".into(),
            Kind::Scalar(dtype) => dtype.name().into(),
            Kind::FixedArray(ArrayType { dtype, shape }) => {
                let shape: Vec<_> = shape.iter().map(usize::to_string).collect();
                format!("ndarray:{}:{}", dtype.name(), shape.join(","))
            }
            Kind::Array(Some(dtype)) => format!("ndarray:{}", dtype.name()),
            Kind::Array(None) => "ndarray".into(),
            Kind::Text => "str".into(),
            Kind::Bytes | Kind::Encoded => "bytes".into(),
            Kind::Any => "any".into(),
        };
        let fixed_bytes = match &kind {
            Kind::FixedArray(array) => array.bytes(),
            Kind::Array(_) => None,
            kind => kind.dtype().map(Dtype::bytes),
        };
        Self { name: name.into(), encoding, kind, fixed_bytes, framing: Framing::Bare }
    }

    pub fn encoded(name: &str, encoding: &str) -> Self {
        Self { encoding: encoding.into(), ..Self::of(name, Kind::Encoded) }
    }
}

/// The columns of a shard, in stored order.
pub type Schema = Vec<Column>;

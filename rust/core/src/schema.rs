//! What a column holds, whatever the format that stores it.

use smallvec::SmallVec;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
}

impl Dtype {
    pub const ALL: [Self; 11] = {
        use Dtype::*;
        [U8, U16, U32, U64, I8, I16, I32, I64, F16, F32, F64]
    };

    /// NumPy's name for it.
    pub fn name(self) -> &'static str {
        const NAMES: [&str; 11] = [
            "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float16",
            "float32", "float64",
        ];
        NAMES[self as usize]
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.name() == name)
    }

    /// Whether the core can convert it to `wider`, which then holds every value.
    pub fn widens_to(self, wider: Self) -> bool {
        let is_integer = !matches!(self, Self::F16 | Self::F32 | Self::F64);
        self == wider
            || is_integer && matches!(wider, Self::I32 | Self::I64) && self.bytes() < wider.bytes()
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }
}

/// The element type and shape of a C-order array.
#[derive(Clone, Debug, PartialEq, Eq)]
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An `i64` that becomes a Python `int`.
    Int,
    Scalar(Dtype),
    FixedArray(ArrayType),
    /// Each value states its shape, and its element type unless that is given here.
    Array(Option<Dtype>),
    Text,
    Bytes,
    /// Bytes for the caller to decode, by the column's `encoding`.
    Encoded,
}

impl Kind {
    /// Of every value.
    pub fn dtype(&self) -> Option<Dtype> {
        match self {
            Self::Int => Some(Dtype::I64),
            Self::Scalar(dtype) | Self::FixedArray(ArrayType { dtype, .. }) => Some(*dtype),
            Self::Array(dtype) => *dtype,
            Self::Text | Self::Bytes | Self::Encoded => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    /// The format's own name for the type.
    pub encoding: String,
    pub kind: Kind,
    /// The size of every value, if they all have one.
    pub fixed_bytes: Option<usize>,
}

/// The columns of a shard, in stored order.
pub type Schema = Vec<Column>;

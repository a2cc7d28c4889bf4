//! What every column operation, such as widening integers or decoding images, has to provide.

use std::ops::Range;

use crate::error::{self, Flaw};
use crate::layout::schema::{Column, Kind};
use crate::sys::mapping::Bytes;

/// Turns each value of a column into a result, while a batch is gathered.
///
/// Shards may store one column in different types, so each method is told the stored column.
pub trait Operation: Send + Sync {
    /// The type of the results, or an error if the operation does not suit the column.
    fn result_kind(&self, stored: &Column) -> error::Result<Kind>;

    /// Asked only about a column that [`Operation::result_kind`] has accepted.
    fn result_size(&self, stored: &Column) -> Size;

    /// Writes all of one value's result.
    fn apply(&self, input: Input, destination: &mut Destination) -> Result<(), Flaw>;

    /// Whether it takes far longer than a copy. It then runs without Python's lock, and can be
    /// interrupted between two values. Only such an operation gets an [`Input::key`].
    fn is_slow(&self) -> bool {
        false
    }

    /// A null, or another value that is not of its column's type, never reaches
    /// [`Operation::apply`]. It comes out unchanged, unless this refuses it.
    fn check_other_type(&self, _stored: &Column) -> Result<(), Flaw> {
        Ok(())
    }
}

/// How large a result is. One whose size is known beforehand goes straight into its batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Size {
    /// In bytes.
    Fixed(usize),
    /// Each element becomes one element. The result has the value's shape, and the operation may
    /// be given only a part of a value.
    PerElement { stored_bytes: usize, result_bytes: usize },
    /// Known only afterwards. The result is text, bytes, or an array with one axis.
    Varying,
}

impl Size {
    /// What a result adds to its sample, as far as that is known without the value.
    pub fn bytes(self) -> usize {
        if let Self::Fixed(bytes) = self { bytes } else { 0 }
    }
}

/// One stored value.
pub struct Input<'a> {
    pub column: &'a Column,
    pub shard: &'a Bytes,
    /// Where the value is in the shard. An array has its header in front, except with
    /// [`Size::PerElement`]: [`crate::layout::array`] reads it.
    pub span: Range<usize>,
    /// The seed of any random choice. It depends only on the sample's position in the order.
    pub key: u64,
}

impl Input<'_> {
    /// Makes `bytes` a copy of the value. A shard lends no slice, because its file may change.
    pub fn copy_into(&self, bytes: &mut Vec<u8>) {
        bytes.resize(self.span.len(), 0);
        self.shard.copy(self.span.start, bytes).expect("a format locates values inside the shard");
    }
}

/// Where one result goes.
pub enum Destination<'a> {
    /// What is still unwritten of its place in the batch.
    InBatch(&'a mut [u8]),
    /// For [`Size::Varying`].
    Appended(&'a mut Results),
}

impl Destination<'_> {
    /// The next `len` bytes of the result, to be overwritten. They are aligned for its elements.
    pub fn next_bytes(&mut self, len: usize) -> &mut [u8] {
        match self {
            Self::InBatch(rest) => rest.split_off_mut(..len).expect("a result has its stated size"),
            Self::Appended(Results { words, len: end }) => {
                let start = std::mem::replace(end, *end + len);
                words.resize(end.div_ceil(size_of::<u64>()), 0);
                &mut bytemuck::cast_slice_mut(words)[start..*end]
            }
        }
    }
}

/// A column's results of varying size, back to back, until their places in a batch are known.
#[derive(Default)]
pub struct Results {
    /// Not bytes, so that they are aligned for any element.
    words: Vec<u64>,
    len: usize,
}

impl Results {
    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }
}

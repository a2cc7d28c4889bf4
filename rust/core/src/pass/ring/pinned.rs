//! Counts what PyTorch's pinned allocator takes for a ring.
//!
//! It rounds each block up to a power of two, and keeps a freed block for a later one of that size.
//! So for each size it holds as many blocks as were ever in use together.

const SIZES: usize = usize::BITS as usize;

/// Counts of blocks, by the logarithm of their size.
pub struct PinnedBlocks {
    in_use: [u32; SIZES],
    allocated: [u32; SIZES],
    allocated_bytes: u64,
}

impl Default for PinnedBlocks {
    fn default() -> Self {
        Self { in_use: [0; SIZES], allocated: [0; SIZES], allocated_bytes: 0 }
    }
}

impl PinnedBlocks {
    /// Counts blocks for these arrays, unless the allocator would have to grow beyond the budget.
    pub fn take(&mut self, array_bytes: impl Iterator<Item = usize> + Clone, budget: u64) -> bool {
        let mut total = self.allocated_bytes;
        for size in array_bytes.clone().map(size_of_block) {
            self.in_use[size] += 1;
            total =
                total.saturating_add(u64::from(self.in_use[size] > self.allocated[size]) << size);
        }
        if total > budget.max(self.allocated_bytes) {
            self.give_back(array_bytes);
            return false;
        }
        for size in array_bytes.map(size_of_block) {
            self.allocated[size] = self.allocated[size].max(self.in_use[size]);
        }
        self.allocated_bytes = total;
        true
    }

    pub fn give_back(&mut self, array_bytes: impl Iterator<Item = usize>) {
        array_bytes.map(size_of_block).for_each(|size| self.in_use[size] -= 1);
    }
}

fn size_of_block(bytes: usize) -> usize {
    bytes.checked_next_power_of_two().unwrap_or(usize::MAX).ilog2() as usize
}

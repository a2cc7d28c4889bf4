//! `shmstream._native`. Importing it loads neither NumPy nor PyTorch.

#[allow(unsafe_code)]
mod arrays;
mod catalog;
mod convert;
mod encoding;
mod errors;
mod formats;
mod logging;
mod operations;
mod order;
mod passes;
mod projection;
#[allow(unsafe_code)]
mod python_buffer;
mod reader;
mod regions;
mod replacements;
mod shared_build;
mod sources;
mod stacking;
mod writer;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::catalog::Catalog;
    #[pymodule_export]
    use crate::formats::{Format, dtype_names, formats, is_image_encoding, may_be_data_file};
    #[pymodule_export]
    use crate::order::{Selection, cursors, rank_len};
    #[pymodule_export]
    use crate::passes::{Meter, Pass, Tally};
    #[pymodule_export]
    use crate::reader::Reader;
    #[pymodule_export]
    use crate::regions::{job_name, leave_jobs, memory_file, roots, scan_caches, scan_jobs};
    #[pymodule_export]
    use crate::replacements::Replacements;
    #[pymodule_export]
    use crate::shared_build::SharedBuild;
    #[pymodule_export]
    use crate::sources::Bucket;
    #[pymodule_export]
    use crate::stacking::{packed_boundaries, stack_ragged};
    #[pymodule_export]
    use crate::writer::{ShardBuilder, array_header, describe_column};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::logging::install();
        Ok(())
    }
}

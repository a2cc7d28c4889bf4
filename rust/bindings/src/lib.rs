//! `shmstream._native`. Importing it loads neither NumPy nor PyTorch.

#[allow(unsafe_code)]
mod arrays;
mod convert;
mod encoding;
mod errors;
mod logging;
mod order;
mod passes;
mod projection;
mod reader;
mod regions;
mod replacements;
mod sources;
#[allow(unsafe_code)]
mod targets;
mod workshop;
mod writer;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::order::{Selection, cursors, rank_len};
    #[pymodule_export]
    use crate::passes::{Meter, Pass, Tally};
    #[pymodule_export]
    use crate::reader::Reader;
    #[pymodule_export]
    use crate::regions::{job_name, leave_jobs, memory_file, roots, survey, survey_caches};
    #[pymodule_export]
    use crate::replacements::Replacements;
    #[pymodule_export]
    use crate::sources::Bucket;
    #[pymodule_export]
    use crate::workshop::Workshop;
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

//! The private module `rollstore._core`. It converts and calls; `rollstore-core` decides.

mod array;
mod envs;
mod errors;
mod files;
mod input;
mod lock;
mod outcomes;
mod output;
mod sampler;
mod source;
mod tags;
mod target;
mod tree;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _core {
    #[pymodule_export]
    use super::files::{Snapshot, create_dataset, describe, exchange, set_about};
    #[pymodule_export]
    use super::outcomes::plain_columns;
    #[pymodule_export]
    use super::sampler::{Sampler, dismiss_helpers};
    #[pymodule_export]
    use super::source::{Reader, Source};
    #[pymodule_export]
    use super::target::Target;

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}

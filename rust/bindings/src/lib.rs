//! The private module `rollstore._core`. It converts and calls; `rollstore-core` decides.

#![deny(unsafe_code)]

mod advantages;
mod annotation;
#[allow(unsafe_code)]
mod array;
mod block;
mod encoding;
mod envs;
mod errors;
mod files;
mod fingerprint;
mod input;
mod lock;
mod origins;
#[allow(unsafe_code)]
mod output;
mod recovery;
mod replica;
mod rollout;
mod sampler;
mod source;
mod spec;
mod system;
mod target;
mod tree;
mod video;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _core {
    #[pymodule_export]
    use super::advantages::gae;
    #[pymodule_export]
    use super::annotation::{Annotation, AnnotationWriter};
    #[pymodule_export]
    use super::block::Author;
    #[pymodule_export]
    use super::encoding::{as_encoding, fork_hooks, is_encoding};
    #[pymodule_export]
    use super::files::{
        Snapshot, codecs, cost_given, create_dataset, describe, follow, is_own_file, replace_dataset, set_about,
    };
    #[pymodule_export]
    use super::fingerprint::fingerprint;
    #[pymodule_export]
    use super::recovery::recover_ring;
    #[pymodule_export]
    use super::replica::{Receiver, Replica, committed_steps};
    #[pymodule_export]
    use super::rollout::{confine, count_step, plain_columns};
    #[pymodule_export]
    use super::sampler::Sampler;
    #[pymodule_export]
    use super::source::{Reader, Source, saved_arguments};
    #[pymodule_export]
    use super::system::{FileLock, exchange, sync};
    #[pymodule_export]
    use super::target::Target;
    #[pymodule_export]
    use super::video::stop_decoding;

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    /// Whether workers may be started by a fork. Apple's frameworks do not survive one.
    #[pymodule_export]
    const MAY_FORK: bool = cfg!(all(target_os = "linux", not(feature = "portable")));

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        rollstore_core::codec::video::LIBRARY.get_or_init(|| &super::video::PyAv);
        rollstore_core::os::CHECK_SIGNALS.get_or_init(|| super::lock::check_signals);
        Ok(())
    }
}

use std::io;
use std::path::{Path, PathBuf};

use crate::os::Interrupt;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The caller asked for something that cannot be done. Nothing was changed.
    #[error("{0}")]
    Invalid(String),
    /// A file is damaged, incomplete or too new.
    #[error("{0}")]
    Format(String),
    /// Another writer has what this one wants.
    #[error("{0}")]
    Busy(String),
    /// A later attempt at this writer's share has begun, so readers ignore what it writes.
    #[error("{0}")]
    Fenced(String),
    #[error("{0}")]
    Memory(String),
    /// No step has all that the sampler needs.
    #[error("{0}")]
    Empty(String),
    /// What a signal's handler raised during a wait, or the video library for a reason other than damage.
    #[error("{0}")]
    Foreign(Box<dyn std::error::Error + Send + Sync>),
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
}

/// Attaches the path to an I/O error.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| match error.downcast::<Interrupt>() {
            Ok(Interrupt(raised)) => Error::Foreign(raised),
            Err(source) => Error::Io { path: path.to_owned(), source },
        })
    }
}

/// Returns an [`Error`] of the named kind with a formatted message.
macro_rules! fail {
    ($kind:ident, $($message:tt)*) => { return Err($crate::Error::$kind(format!($($message)*))) };
}
pub(crate) use fail;

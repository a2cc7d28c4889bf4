//! The one error type of the core.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;

pub type Result<T> = std::result::Result<T, Error>;

/// What is wrong with stored bytes. The caller adds the file and the sample.
pub type Flaw = String;

/// Polled during long work. Returning `true` abandons that work with [`Kind::Interrupted`].
pub type Interrupt<'a> = &'a dyn Fn() -> bool;

/// How often a thread that waits polls its [`Interrupt`].
pub const INTERRUPT_INTERVAL: std::time::Duration = std::time::Duration::from_millis(50);

/// What went wrong, as far as a caller would handle it differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    NotFound,
    Denied,
    Unreachable,
    Io,
    Corrupt,
    Config,
    Collate,
    OutOfRange,
    OutOfMemory,
    Usage,
    Interrupted,
    /// The cache cannot take a file. It never reaches a user.
    NoRoom,
    /// A copy of a shard was damaged, on its way or in the cache. Another may be sound.
    Lost,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: Kind,
    message: Box<str>,
}

impl Error {
    #[cold]
    pub fn new(kind: Kind, message: impl Display) -> Self {
        Self { kind, message: message.to_string().into() }
    }

    pub fn config(message: impl Display) -> Self {
        Self::new(Kind::Config, message)
    }

    pub fn corrupt(path: &Path, problem: impl Display) -> Self {
        Self::new(
            Kind::Corrupt,
            format_args!("{}: {problem}. Restore the file or rewrite the dataset.", path.display()),
        )
    }

    pub fn io(action: &str, path: &Path, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let kind = match cause.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Kind::NotFound,
            io::ErrorKind::PermissionDenied => Kind::Denied,
            _ => Kind::Io,
        };
        Self::new(kind, format_args!("cannot {action} {}: {cause}", path.display()))
    }

    pub fn changed(path: &Path) -> Self {
        let path = path.display();
        Self::new(Kind::Usage, format_args!("{path} has changed: build a new dataset to read it"))
    }

    pub fn out_of_memory(bytes: u64, purpose: impl Display) -> Self {
        Self::new(Kind::OutOfMemory, format_args!("cannot allocate {bytes} bytes for {purpose}"))
    }

    pub fn check(interrupt: Interrupt) -> Result<()> {
        if interrupt() { Err(Self::new(Kind::Interrupted, "interrupted")) } else { Ok(()) }
    }

    /// The same error, with what was being done in front.
    pub fn during(self, activity: impl Display) -> Self {
        Self::new(self.kind, format_args!("{activity}: {self}"))
    }

    pub fn advising(self, remedy: &str) -> Self {
        Self::new(self.kind, format_args!("{self}. {remedy}."))
    }
}

/// For messages.
pub fn size(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

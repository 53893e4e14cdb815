//! What the console shows of a session: dsh's events folded into entries, without I/O.

mod entry;
mod markdown;
mod stage;

pub use entry::Entry;
pub use stage::{Change, LiveTranscript, Opening, ReadOnly};

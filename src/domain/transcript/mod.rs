//! What the console shows of a session: dsh's events folded into entries, without I/O.

mod entry;
mod live;
pub mod markdown;

pub use entry::Entry;
pub use live::{Change, Delivery, LiveTranscript, PageInfo, ReadOnly};

//! The row fold: journal entries to the rows that dsh-storage kept. It does no I/O.
//!
//! A batch is folded in two steps. [`changes`] says what its entries would do, the store loads the
//! rows that this touches, and a [`SessionRows`] works out what to write.

mod change;
mod rows;
mod session_rows;
mod snapshot;

pub use change::{Change, Edit, Related, changes, stored_session_id};
pub use rows::{AGENT, ARCHIVING, BASELINE, CALLER, MessageRow, PARENT, Rollup};
pub use session_rows::SessionRows;

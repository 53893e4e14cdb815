//! The span fold: journal entries to the spans that dsh-langfuse sent. It does no I/O.
//!
//! A span is made once, when it is complete, with ids and times that come from its events.

mod capture;
mod fold;
mod generation;
mod mask;
mod otlp;
mod span;
mod state;
mod steps;

pub use capture::{Captured, ModelCall, SIDE_CALL};
pub use fold::{Fold, Input, Need};
pub use mask::Masker;
pub use otlp::{Destination, encode};
pub use span::{Span, is_in_langfuse, langfuse_baggage, parse_traceparent};
pub use state::{Delegation, State, TaskInfo};

//! What each release stored, opened by today's relay. See docs/testing.md.

mod archives;
mod conversations;
mod fixture;
mod relocate;
mod settings;
mod sinks;
mod stores;
mod tasks;

pub use fixture::Release;

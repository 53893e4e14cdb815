//! Tests of the task rules.

mod examples;
mod recordings;

pub use super::samples::*;

//! dsh-relay serves DeepSeek Harness (dsh) agents over A2A.
//!
//! The product is the `dsh-relay` command, its settings and its routes. The library's whole
//! interface is [`run`].

mod a2a;
mod actors;
mod app;
mod archive;
mod atomic;
mod cli;
mod config;
mod demo;
mod domain;
mod dsh;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod git;
mod http;
mod ids;
mod json;
mod locks;
mod metrics;
mod net;
mod offload;
mod retry;
mod runtime;
mod sandbox;
mod secret;
mod services;
mod stores;
#[cfg(test)]
mod testing;
mod text;
mod time;

pub use cli::run;

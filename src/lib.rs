//! dsh-relay serves DeepSeek Harness (dsh) agents over A2A.
//!
//! The product is the `dsh-relay` command, its settings and its routes. The library's whole
//! interface is [`run`].

mod a2a;
mod actors;
mod archive;
mod auth;
mod backoff;
mod cli;
mod config;
mod console;
mod demo;
mod dsh;
mod files;
#[cfg(test)]
mod fuzz;
mod gateway;
mod http;
mod journal;
mod json;
mod metrics;
mod mirror;
mod net;
mod secret;
mod stores;
mod task;
mod text;
mod time;
mod trace;

pub use cli::run;

//! dsh-relay serves DeepSeek Harness (dsh) agents over A2A.
//!
//! The product is the `dsh-relay` command, its settings and its routes. The library's whole
//! interface is [`run`].

mod a2a;
mod actors;
mod archive;
mod auth;
mod cli;
mod config;
mod demo;
mod domain;
mod dsh;
mod files;
#[cfg(test)]
mod fuzz;
mod gateway;
mod http;
mod ids;
mod json;
mod metrics;
mod net;
mod retry;
mod secret;
mod stores;
mod text;
mod time;

pub use cli::run;

//! The built `dsh-relay` against the real dsh and the scripted model, all on loopback.
//!
//! Tests that need more than Rust and Python, or much time, are ignored here, and `scripts/test-all` runs them.

#![allow(clippy::unwrap_used)]

mod agent_settings;
mod agents;
mod answers;
mod archives;
mod attachments;
mod background;
mod bindings;
mod bodies;
mod callers;
mod cli;
mod cli_scripts;
mod clients;
mod cluster;
mod console;
mod contexts;
mod faults;
mod following;
mod frameworks;
mod gateway;
mod gateway_access;
mod gcs;
mod launching;
mod limits;
mod mirror;
mod operating;
mod parts;
mod plugin_style;
mod protocol;
mod push;
mod queueing;
mod recovery;
mod redis_store;
mod release;
mod replies;
mod repos;
mod requests;
mod rest;
mod retention;
mod sandbox;
mod security;
mod signals;
mod stand_in;
mod subscribers;
mod support;
mod task_stores;
mod team_guide;
mod trace_delivery;
mod tracing;
mod webhooks;
mod whole_answers;
mod workers;

//! The use cases. They own no changing state, and work through the actors' handles.

pub mod a2a;
pub mod access;
pub mod admin;
pub mod agents;
pub mod body_memory;
pub mod chats;
pub mod console;
pub mod contexts;
pub mod downloads;
pub mod gateway;
pub mod health;
pub mod oidc;
pub mod peers;
pub mod removal;
pub mod reports;
pub mod slots;
pub mod webhooks;
pub mod workers;

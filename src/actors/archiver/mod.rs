//! Workspace archives.

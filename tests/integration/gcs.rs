//! The GCS task store and workspace archives.

//! Stand-ins for Google Cloud Storage.

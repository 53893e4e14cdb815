//! Writes a small file so that a reader gets the old one or the new one, whole.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

pub fn replace(path: &Path, content: &str, mode: u32) -> io::Result<()> {
    let mut builder = tempfile::Builder::new();
    let mut draft = builder
        .permissions(PermissionsExt::from_mode(mode))
        .tempfile_in(path.parent().unwrap_or(path))?;
    draft.write_all(content.as_bytes())?;
    draft.persist(path)?;
    Ok(())
}

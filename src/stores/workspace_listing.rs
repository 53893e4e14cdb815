//! Lists the files of a workspace, a page at a time. It follows no link, and blocks.

use std::io;
use std::path::{Path, PathBuf};

use cap_std::fs::{Dir, Metadata};

/// What is deeper counts as unreadable.
const MAX_DEPTH: usize = 256;

pub struct Listed {
    /// From the workspace.
    pub path: PathBuf,
    /// `None` for a folder that cannot be read.
    pub metadata: Option<Metadata>,
}

/// What is below `folder`, but the folders themselves and the top's `.git`, in the order of the paths.
pub fn list(root: &Dir, folder: &Path, after: &Path, limit: usize) -> io::Result<Vec<Listed>> {
    let (mut pending, mut found) = (children(root, folder)?, Vec::new());
    while let Some(path) = pending.pop().filter(|_| found.len() < limit) {
        if path == Path::new(".git") || (path <= after && !after.starts_with(&path)) {
            continue;
        }
        // It has gone meanwhile.
        let Ok(metadata) = root.symlink_metadata(&path) else { continue };
        let is_shallow = path.components().count() < MAX_DEPTH;
        match (metadata.is_dir() && is_shallow).then(|| children(root, &path)) {
            Some(Ok(children)) => pending.extend(children),
            _ if path <= after => {}
            _ => found.push(Listed { path, metadata: Some(metadata).filter(|it| !it.is_dir()) }),
        }
    }
    Ok(found)
}

/// The last first.
fn children(root: &Dir, folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = root.read_dir(Path::new(".").join(folder))?;
    let paths = entries.map(|entry| Ok(folder.join(entry?.file_name())));
    let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
    paths.sort_unstable_by(|a, b| b.cmp(a));
    Ok(paths)
}

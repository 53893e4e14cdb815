//! A folder that things are renamed into before they are deleted, so that each goes whole or not at all.
//! Everything here blocks.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::Command;

use cap_std::ambient_authority;
use cap_std::fs::{Dir, Permissions, PermissionsExt};
use uuid::Uuid;
use walkdir::WalkDir;

use crate::text::excerpt;

/// Each gets into one more level of folders that cannot be read.
const ATTEMPTS: usize = 8;

pub struct Trash(PathBuf);

impl Trash {
    /// It must be on the file system of what it takes.
    pub fn inside(folder: &Path) -> Self {
        Self(folder.join(".trash"))
    }

    /// One that is not there is no error. A link is taken itself.
    pub fn take(&self, from: &Dir, path: &Path) -> io::Result<()> {
        if from.symlink_metadata(path).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            return Ok(());
        }
        fs::create_dir_all(&self.0)?;
        from.rename(
            path,
            &Dir::open_ambient_dir(&self.0, ambient_authority())?,
            Uuid::new_v4().to_string(),
        )
    }

    /// Only for a path whose parent no sandbox can replace.
    pub fn take_path(&self, path: &Path) -> io::Result<()> {
        let Some((parent, name)) = path.parent().zip(path.file_name()).filter(|it| it.0.exists())
        else {
            return Ok(());
        };
        self.take(&Dir::open_ambient_dir(parent, ambient_authority())?, name.as_ref())
    }

    /// Returns how many bytes it had. `rm` copes with any depth, where a walk of our own would run out of stack.
    pub fn empty(&self) -> io::Result<u64> {
        if !self.0.exists() {
            return Ok(0);
        }
        let (bytes, mut said) = (size_of(&self.0), Vec::new());
        for _ in 0..ATTEMPTS {
            let output = Command::new("rm").arg("-rf").arg(&self.0).output()?;
            if output.status.success() {
                return Ok(bytes);
            }
            said = output.stderr;
            self.make_writable()?;
        }
        Err(io::Error::other(excerpt(String::from_utf8_lossy(&said).trim(), 300).into_owned()))
    }

    /// For the read-only folders that build tools make. `chmod -R` would follow a link that a process of the
    /// agent's swaps in.
    fn make_writable(&self) -> io::Result<()> {
        let trash = Dir::open_ambient_dir(&self.0, ambient_authority())?;
        for folder in
            WalkDir::new(&self.0).into_iter().flatten().filter(|it| it.file_type().is_dir())
        {
            let path = folder.path().strip_prefix(&self.0).unwrap_or(folder.path());
            let _ = trash.set_permissions(path, Permissions::from_mode(0o700));
        }
        Ok(())
    }
}

/// One that is not there is no error. Only for a path whose parent no sandbox can replace.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    Trash(path.to_owned()).empty().map(drop)
}

/// Of the files below it, without following links.
pub fn size_of(path: &Path) -> u64 {
    let entries = WalkDir::new(path).follow_root_links(false).into_iter().flatten();
    let files =
        entries.filter(|entry| entry.file_type().is_file()).flat_map(|file| file.metadata());
    files.fold(0, |sum, file| sum.saturating_add(file.len()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn read_only_folders_go_and_what_a_link_leads_to_stays() {
        let folder = tempfile::tempdir().unwrap();
        let [workspace, outside] = ["workspace", "outside"].map(|name| folder.path().join(name));
        let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
        fs::create_dir_all(workspace.join("cache")).unwrap();
        fs::create_dir(&outside).unwrap();
        fs::write(workspace.join("cache/file"), "abc").unwrap();
        symlink(&outside, workspace.join("cache/link")).unwrap();
        for path in [&workspace.join("cache"), &outside] {
            fs::set_permissions(path, fs::Permissions::from_mode(0o555)).unwrap();
        }
        let trash = Trash::inside(folder.path());
        trash.take_path(&workspace).unwrap();
        trash.make_writable().unwrap();
        let taken = fs::read_dir(&trash.0).unwrap().next().unwrap().unwrap().path();
        assert_eq!((mode(&taken.join("cache")), mode(&outside)), (0o700, 0o555));
        assert_eq!((trash.empty().unwrap(), trash.0.exists(), outside.exists()), (3, false, true));
    }
}

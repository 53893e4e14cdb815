//! Opens a workspace, in which the agent may be making links at that very moment. Everything here blocks.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use cap_std::ambient_authority;
use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use rustix::fs::{Mode, OFlags};

use super::files::FileError;
use crate::sandbox::folder::CallerFolder;
use crate::sandbox::user;

#[derive(Clone, Debug)]
pub struct Workspace {
    /// As dsh has it.
    path: PathBuf,
    /// For one that is in a caller's sandbox. There only the last name of `path` counts.
    caller: Option<CallerFolder>,
    /// A sandbox names its files. A link in it is then followed only if it is relative.
    is_confined: bool,
}

impl Workspace {
    /// One whose own path no sandbox can change.
    pub fn at(path: &Path) -> Self {
        Self { path: path.to_owned(), caller: None, is_confined: false }
    }

    /// `agent.workspace`, which every caller's sandbox has.
    pub fn shared_by_sandboxes(path: &Path) -> Self {
        Self { is_confined: true, ..Self::at(path) }
    }

    pub fn in_sandbox(path: &Path, caller: CallerFolder) -> Self {
        Self { path: path.to_owned(), caller: Some(caller), is_confined: true }
    }

    /// Where it is on the host. In a sandbox it may have been replaced by a link.
    pub fn location(&self) -> PathBuf {
        self.caller.as_ref().map_or(self.path.clone(), |it| it.workspaces().join(self.name()))
    }

    fn name(&self) -> &Path {
        self.path.file_name().unwrap_or("unnamed".as_ref()).as_ref()
    }

    /// Only for a path that the relay chose.
    pub fn create(&self) -> io::Result<()> {
        let Some(caller) = &self.caller else { return fs::create_dir_all(&self.path) };
        caller.create()?;
        if existing_is_fine(fs::create_dir(self.location()))? {
            user::give(rustix::fs::CWD, &self.location())?;
        }
        self.link()
    }

    /// Makes the path that dsh has lead to it on the host too.
    pub fn link(&self) -> io::Result<()> {
        let (Some(shared), Some(_)) = (self.path.parent(), &self.caller) else { return Ok(()) };
        let location = self.location();
        let Some(from_data_dir) = shared.parent().and_then(|it| location.strip_prefix(it).ok())
        else {
            return Ok(());
        };
        fs::create_dir_all(shared)?;
        let target = Path::new("..").join(from_data_dir);
        existing_is_fine(std::os::unix::fs::symlink(target, &self.path)).map(drop)
    }

    /// Fails if it is a link.
    pub fn open(&self) -> io::Result<Dir> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(Dir::from_std_file(rustix::fs::open(self.location(), flags, Mode::empty())?.into()))
    }

    /// Follows a link that no sandbox can have made.
    pub fn root(&self) -> io::Result<Dir> {
        match self.caller {
            Some(_) => self.open(),
            None => Dir::open_ambient_dir(&self.path, ambient_authority()),
        }
    }

    /// Opens a regular file in it, which may be named by an absolute path or through links.
    pub fn open_file(&self, path: &Path) -> Result<File, FileError> {
        let (root, resolved) = match self.is_confined {
            // The host resolves nothing, since its errors would tell which files it has.
            true => (self.path.clone(), self.path.join(path)),
            false => (self.path.canonicalize()?, self.path.join(path).canonicalize()?),
        };
        let inside = resolved.strip_prefix(&root).map_err(|_| FileError::Outside)?;
        let folder = self.root()?;
        // The agent may have swapped a folder for a link since, but no path leads out of a `Dir`.
        let file = match folder.open_with(Path::new(".").join(inside), &reading(OFlags::empty())) {
            Err(error)
                if error.kind() == ErrorKind::PermissionDenied
                    && error.raw_os_error().is_none() =>
            {
                return Err(FileError::Outside);
            }
            opened => opened?.into_std(),
        };
        if file.metadata()?.is_file() { Ok(file) } else { Err(FileError::Irregular) }
    }

    /// A place on its file system that no sandbox sees. The name is fixed, so that what a killed relay
    /// has left is found again.
    pub fn staging(&self) -> PathBuf {
        let mut name = OsString::from(".restoring-");
        name.push(self.name());
        self.caller
            .as_ref()
            .map_or(self.path.with_file_name(&name), |caller| caller.path.join(&name))
    }

    /// Makes that folder the workspace, unless there is one with files in it.
    pub fn replace_with(&self, staged: &Path) -> io::Result<()> {
        if self.caller.is_some() {
            user::give_all(staged)?;
        }
        self.move_in(staged)
    }

    /// The same, for one that the sandbox's user has already.
    pub fn move_in(&self, staged: &Path) -> io::Result<()> {
        self.caller.iter().try_for_each(CallerFolder::create)?;
        fs::rename(staged, self.location())?;
        self.link()
    }
}

/// Opening a pipe would otherwise wait for a writer.
pub fn reading(flags: OFlags) -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).custom_flags((flags | OFlags::NONBLOCK).bits().cast_signed());
    options
}

/// False if it was there already.
fn existing_is_fine(made: io::Result<()>) -> io::Result<bool> {
    match made {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        made => made.map(|()| true),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::process::Command;

    use super::*;
    use crate::ids::CallerId;

    fn sandboxed(data_dir: &Path, path: &Path) -> Workspace {
        Workspace::in_sandbox(path, CallerFolder::new(&data_dir.join("s"), &CallerId::Anonymous))
    }

    #[test]
    fn only_regular_files_inside_the_workspace_open() {
        for is_sandboxed in [false, true] {
            let root = tempfile::tempdir().unwrap();
            let path = root.path().join("workspaces/work");
            let workspace =
                if is_sandboxed { sandboxed(root.path(), &path) } else { Workspace::at(&path) };
            workspace.create().unwrap();
            fs::create_dir(path.join("folder")).unwrap();
            fs::write(path.join("inside"), "").unwrap();
            fs::write(path.join("../work-secret"), "").unwrap();
            symlink("inside", path.join("near")).unwrap();
            symlink("../work-secret", path.join("far")).unwrap();
            symlink("..", path.join("up")).unwrap();
            symlink(path.join("inside"), path.join("absolute")).unwrap();
            assert!(Command::new("mkfifo").arg(path.join("pipe")).status().unwrap().success());

            let open = |name: &str| workspace.open_file(Path::new(name));
            for name in ["inside", "near", path.join("inside").to_str().unwrap()] {
                assert!(open(name).is_ok(), "{name}");
            }
            for name in ["absolute", "../work/inside"] {
                assert_eq!(open(name).is_ok(), !is_sandboxed, "{name}");
            }
            for name in ["far", "up/work-secret", "../work-secret"] {
                assert!(matches!(open(name), Err(FileError::Outside)), "{name}");
            }
            for name in ["folder", "pipe"] {
                assert!(matches!(open(name), Err(FileError::Irregular)), "{name}");
            }
        }
    }

    #[test]
    fn a_sandbox_gains_nothing_by_naming_another_folder_or_by_replacing_its_own() {
        let root = tempfile::tempdir().unwrap();
        let (host, secret) = (root.path().join("host"), root.path().join("host/secret"));
        fs::create_dir(&host).unwrap();
        fs::write(&secret, "").unwrap();
        let (named, replaced) =
            (sandboxed(root.path(), &host), sandboxed(root.path(), &root.path().join("w/a")));
        replaced.create().unwrap();
        fs::remove_dir(replaced.location()).unwrap();
        symlink(&host, replaced.location()).unwrap();
        replaced.create().unwrap();
        fs::create_dir(named.location()).unwrap();

        assert!(replaced.open().is_err());
        for workspace in [named, replaced] {
            let error = |path: &Path| workspace.open_file(path).unwrap_err().to_string();
            error(Path::new("secret"));
            assert_eq!(error(&secret), error(&host.join("missing")));
        }
    }
}

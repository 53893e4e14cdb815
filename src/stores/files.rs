//! Files that the agent presents, as artifacts.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use cap_std::ambient_authority;
use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustix::fs::OFlags;

use crate::a2a::protojson::Base64;
use crate::a2a::{Artifact, Content, Part};
use crate::config::Limits;
use crate::domain::task::Presentation;
use crate::ids::TaskId;

const PATH_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("it is outside the workspace")]
    Outside,
    #[error("it is not a regular file")]
    Irregular,
    #[error("it is larger than {0} bytes (limits.presented_file_bytes)")]
    TooLarge(u64),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The copies of the presented files that are too large to travel inside a task.
pub struct PresentedFiles {
    folder: PathBuf,
    inline_bytes: u64,
    max_bytes: u64,
}

/// The path of a copy's URL, which follows that of the A2A routes.
pub fn url_path(task_id: &TaskId, artifact_id: &str, name: &str) -> String {
    let [task_id, artifact_id, name] =
        [task_id, artifact_id, name].map(|text| utf8_percent_encode(text, PATH_SEGMENT));
    format!("/files/{task_id}/{artifact_id}/{name}")
}

impl PresentedFiles {
    pub fn new(data_dir: &Path, limits: &Limits) -> Self {
        let [inline_bytes, max_bytes] =
            [limits.inline_file_bytes, limits.presented_file_bytes].map(|bytes| bytes as u64);
        Self { folder: data_dir.join("files"), inline_bytes, max_bytes }
    }

    pub async fn open(&self, task_id: &TaskId, artifact_id: &str) -> Option<File> {
        Some(tokio::fs::File::open(self.path(task_id, artifact_id)?).await.ok()?.into_std().await)
    }

    /// `None` for ids that the relay would never make.
    fn path(&self, task_id: &TaskId, artifact_id: &str) -> Option<PathBuf> {
        let plain = |id: &str| id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        (plain(task_id) && plain(artifact_id))
            .then(|| self.folder.join(task_id.as_str()).join(artifact_id))
    }

    /// Blocks. A large file is copied, so that its URL gives what was presented even after the agent
    /// has changed or removed the original.
    pub fn to_artifact(&self, presented: &Presentation) -> Result<Artifact, FileError> {
        let Presentation { task_id, artifact_id, file, workspace, base_url } = presented;
        let source = open_inside(Path::new(workspace), Path::new(&file.path))?;
        let size = source.metadata()?.len();
        if size > self.max_bytes {
            return Err(FileError::TooLarge(self.max_bytes));
        }
        let name = crate::text::file_name(&file.path);
        let mut source = source.take(size);
        let content = if size <= self.inline_bytes {
            let mut bytes = Vec::new();
            source.read_to_end(&mut bytes)?;
            Content::Raw(Base64(bytes.into()))
        } else {
            let kept = self.path(task_id, artifact_id).ok_or(FileError::Outside)?;
            kept.parent().map(fs::create_dir_all).transpose()?;
            let mut copy = File::create(kept)?;
            io::copy(&mut source, &mut copy)?;
            copy.sync_all()?;
            Content::Url(format!("{base_url}{}", url_path(task_id, artifact_id, &name)))
        };
        let media_type = mime_guess::from_path(&name).first_or_octet_stream();
        let parts =
            vec![Part { filename: name.clone(), ..Part::new(content, media_type.as_ref()) }];
        Ok(Artifact {
            artifact_id: artifact_id.clone(),
            name,
            description: file.description.clone(),
            parts,
        })
    }
}

/// Opens a regular file of the workspace, which may be named by an absolute path or through links.
pub fn open_inside(workspace: &Path, path: &Path) -> Result<File, FileError> {
    let (root, resolved) = (workspace.canonicalize()?, workspace.join(path).canonicalize()?);
    let inside = resolved.strip_prefix(&root).map_err(|_| FileError::Outside)?;
    // The agent may have swapped a folder for a link since, but no path leads out of a `Dir`.
    let folder = Dir::open_ambient_dir(root, ambient_authority())?;
    let mut options = OpenOptions::new();
    // Opening a pipe would otherwise wait for a writer.
    options.read(true).custom_flags(OFlags::NONBLOCK.bits().cast_signed());
    let file = folder.open_with(Path::new(".").join(inside), &options)?.into_std();
    if file.metadata()?.is_file() { Ok(file) } else { Err(FileError::Irregular) }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_regular_files_inside_the_workspace_open() {
        let root = tempfile::tempdir().unwrap();
        let workspace = root.path().join("work");
        fs::create_dir_all(workspace.join("folder")).unwrap();
        fs::write(workspace.join("inside"), "").unwrap();
        fs::write(root.path().join("work-secret"), "").unwrap();
        symlink("inside", workspace.join("near")).unwrap();
        symlink("../work-secret", workspace.join("far")).unwrap();
        symlink("..", workspace.join("up")).unwrap();
        assert!(
            std::process::Command::new("mkfifo")
                .arg(workspace.join("pipe"))
                .status()
                .unwrap()
                .success()
        );

        let open = |path: &str| open_inside(&workspace, Path::new(path));
        symlink(workspace.join("inside"), workspace.join("absolute")).unwrap();
        for path in [
            "inside",
            "near",
            "absolute",
            "../work/inside",
            workspace.join("inside").to_str().unwrap(),
        ] {
            assert!(open(path).is_ok(), "{path}");
        }
        for path in ["far", "up/work-secret", "../work-secret"] {
            assert!(matches!(open(path), Err(FileError::Outside)), "{path}");
        }
        for path in ["folder", "pipe"] {
            assert!(matches!(open(path), Err(FileError::Irregular)), "{path}");
        }
    }
}

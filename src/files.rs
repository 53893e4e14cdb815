//! Files that the agent presents, as artifacts.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustix::fs::OFlags;

use crate::a2a::protojson::Base64;
use crate::a2a::{Artifact, Content, Part};
use crate::config::Frozen;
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

/// Where the copy of a large file is kept. `None` for ids that the relay would never make.
pub fn kept_path(config: &Frozen, task_id: &TaskId, artifact_id: &str) -> Option<PathBuf> {
    let plain = |id: &str| id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    let path = config.data_dir.join("files").join(task_id.as_str()).join(artifact_id);
    (plain(task_id) && plain(artifact_id)).then_some(path)
}

/// Blocks. A large file is copied, so that its URL gives what was presented even after the agent
/// has changed or removed the original.
pub fn to_artifact(config: &Frozen, presented: &Presentation) -> Result<Artifact, FileError> {
    let Presentation { task_id, artifact_id, file, workspace, base_url } = presented;
    let source = open_inside(Path::new(workspace), Path::new(&file.path))?;
    let (size, limit) = (source.metadata()?.len(), config.limits.presented_file_bytes as u64);
    if size > limit {
        return Err(FileError::TooLarge(limit));
    }
    let name = crate::text::file_name(&file.path);
    let mut source = source.take(size);
    let content = if size <= config.limits.inline_file_bytes as u64 {
        let mut bytes = Vec::new();
        source.read_to_end(&mut bytes)?;
        Content::Raw(Base64(bytes.into()))
    } else {
        let kept = kept_path(config, task_id, artifact_id).ok_or(FileError::Outside)?;
        kept.parent().map(fs::create_dir_all).transpose()?;
        let mut copy = File::create(kept)?;
        io::copy(&mut source, &mut copy)?;
        copy.sync_all()?;
        let name = utf8_percent_encode(&name, PATH_SEGMENT);
        Content::Url(format!("{base_url}/files/{task_id}/{artifact_id}/{name}"))
    };
    let media_type = mime_guess::from_path(&name).first_or_octet_stream();
    let parts = vec![Part { filename: name.clone(), ..Part::new(content, media_type.as_ref()) }];
    Ok(Artifact {
        artifact_id: artifact_id.clone(),
        name,
        description: file.description.clone(),
        parts,
    })
}

pub fn open_inside(workspace: &Path, path: &Path) -> Result<File, FileError> {
    let resolved = workspace.join(path).canonicalize()?;
    if !resolved.starts_with(workspace.canonicalize()?) {
        return Err(FileError::Outside);
    }
    // Opening a pipe would otherwise wait for a writer.
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
    let file = File::options().read(true).custom_flags(flags).open(resolved)?;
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
        assert!(open("inside").is_ok() && open("near").is_ok());
        for path in ["far", "up/work-secret", "../work-secret"] {
            assert!(matches!(open(path), Err(FileError::Outside)), "{path}");
        }
        for path in ["folder", "pipe"] {
            assert!(matches!(open(path), Err(FileError::Irregular)), "{path}");
        }
    }
}

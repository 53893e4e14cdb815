//! Files that the agent presents, as artifacts.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::workspace::Workspace;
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
    pub fn to_artifact(
        &self,
        presented: &Presentation,
        workspace: &Workspace,
    ) -> Result<Artifact, FileError> {
        let Presentation { task_id, artifact_id, file, base_url, .. } = presented;
        let source = workspace.open_file(Path::new(&file.path))?;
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

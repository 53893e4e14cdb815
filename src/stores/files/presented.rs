//! Files that the agent presents, as artifacts.

use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use tempfile::NamedTempFile;

use super::{FileStore, url_path};
use crate::a2a::{Artifact, Content, FileContent, Part};
use crate::config::Limits;
use crate::domain::task::Presentation;
use crate::stores::workspace::Workspace;

/// In the metadata of a part.
const CHANGED: &str = "changedSincePresented";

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

pub struct PresentedFiles {
    pub store: FileStore,
    inline_bytes: u64,
    pub max_bytes: u64,
}

impl PresentedFiles {
    pub fn new(store: FileStore, limits: &Limits) -> Self {
        let [inline_bytes, max_bytes] =
            [limits.inline_file_bytes, limits.presented_file_bytes].map(|bytes| bytes as u64);
        Self { store, inline_bytes, max_bytes }
    }

    /// Blocks until the copy is durable.
    pub fn to_artifact(
        &self,
        presented: &Presentation,
        workspace: &Workspace,
    ) -> Result<Artifact, FileError> {
        let Presentation { task_id, artifact_id, file, base_url, at, .. } = presented;
        let source = workspace.open_file(Path::new(&file.path))?;
        let size = source.metadata()?.len();
        if size > self.max_bytes {
            return Err(FileError::TooLarge(self.max_bytes));
        }
        let mut draft = self.store.draft()?;
        io::copy(&mut (&source).take(size), draft.as_file_mut())?;
        // The event's time is rounded down.
        let presented_at = UNIX_EPOCH + Duration::from_millis(at.0.max(0).cast_unsigned() + 1);
        let has_changed = source.metadata()?.modified()? > presented_at;

        let name = crate::text::file_name(&file.path);
        let media_type = mime_guess::from_path(&name).first_or_octet_stream();
        let url = format!("{base_url}{}", url_path(task_id, artifact_id, &name));
        let mut part = self.keep_as_part(draft, &name, media_type.as_ref(), url)?;
        part.metadata.extend(has_changed.then(|| (CHANGED.to_owned(), true.into())));
        let (artifact_id, description) = (artifact_id.clone(), file.description.clone());
        Ok(Artifact { artifact_id, name, description, parts: vec![part], ..Artifact::default() })
    }

    /// Blocks until it is durable. It is shown as `url` if it is large.
    pub fn keep_as_part(
        &self,
        draft: NamedTempFile,
        name: &str,
        media_type: &str,
        url: String,
    ) -> io::Result<Part> {
        let mut stored = self.store.keep(draft)?;
        stored.url = (stored.bytes > self.inline_bytes).then_some(url);
        let part = Part::new(Content::Raw(FileContent::Stored(stored)), media_type);
        Ok(Part { filename: name.to_owned(), ..part })
    }
}

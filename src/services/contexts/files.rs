//! Lists and opens the files of a context's workspace, or of its archive if the workspace is not here.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use cap_std::fs::MetadataExt;
use reqwest::Method;
use reqwest::header::HeaderMap;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Answer, ContextError, Contexts, Target};
use crate::actors::archiver::Archiver;
use crate::actors::mailbox::to_completion;
use crate::actors::pool::Pool;
use crate::domain::context::Context;
use crate::offload::blocking;
use crate::stores::files::{FileError, FileStore, path_segment};
use crate::stores::gcs::ContextKey;
use crate::stores::trash::remove_tree;
use crate::stores::workspace::Workspace;
use crate::stores::workspace_listing::{Listed, list};
use crate::time::Timestamp;

const DEFAULT_PAGE_SIZE: usize = 1000;
const MAX_PAGE_SIZE: usize = 10_000;

#[derive(Clone)]
pub struct WorkspaceFiles {
    pub pool: Pool,
    pub store: FileStore,
    pub archiver: Option<Archiver>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct FileQuery {
    pub folder: String,
    pub page_size: Option<usize>,
    pub page_token: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FilePage {
    files: Vec<WorkspaceFile>,
    next_page_token: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct WorkspaceFile {
    path: String,
    #[serde(flatten)]
    kind: Kind,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum Kind {
    File {
        bytes: u64,
        modified_at: Timestamp,
        url: String,
    },
    Link,
    /// A socket or a pipe.
    Other,
    /// A folder.
    Unreadable,
}

impl Contexts {
    pub async fn list_files(
        &self,
        target: &Target<'_>,
        query: FileQuery,
    ) -> Result<Answer<FilePage>, ContextError> {
        let (folder, size) =
            (relative(query.folder.as_bytes())?, query.page_size.unwrap_or(DEFAULT_PAGE_SIZE));
        if !(1..=MAX_PAGE_SIZE).contains(&size) {
            return Err(ContextError::Invalid(format!("pageSize must be 1 to {MAX_PAGE_SIZE}")));
        }
        let after = URL_SAFE_NO_PAD.decode(&query.page_token);
        let after = after
            .map_err(|_| ContextError::Invalid("pageToken is not one of this route's".into()))?;
        if let Some(peer) = self.holder_of(target).await? {
            return self
                .pass_on(&peer, target, (Method::GET, "/files"), |it| it.query(&query))
                .await;
        }
        let base = format!("{}{}", target.requester.url, target.path());
        let page = move |workspace: &Workspace| {
            let mut found =
                list(&workspace.root()?, &folder, OsStr::from_bytes(&after).as_ref(), size + 1)?;
            let has_more = found.len() > size;
            found.truncate(size);
            let last = found.last().filter(|_| has_more).map(|it| it.path.as_os_str().as_bytes());
            let next_page_token = URL_SAFE_NO_PAD.encode(last.unwrap_or_default());
            Ok(FilePage {
                files: found.into_iter().map(|it| describe(it, &base)).collect(),
                next_page_token,
            })
        };
        self.read(target, page).await.map(Answer::Local)
    }

    /// `conditions` are the request's headers that ask for a range or a version, which another node needs.
    pub async fn open_file(
        &self,
        target: &Target<'_>,
        path: &[u8],
        conditions: HeaderMap,
    ) -> Result<Answer<File>, ContextError> {
        let path = relative(path)?;
        match self.holder_of(target).await? {
            Some(peer) => {
                self.pass_on(&peer, target, (Method::GET, &url_path(&path)), |it| {
                    it.headers(conditions)
                })
                .await
            }
            None => self
                .read(target, move |workspace| workspace.open_file(&path))
                .await
                .map(Answer::Local),
        }
    }

    async fn read<T: Send + 'static>(
        &self,
        target: &Target<'_>,
        reader: impl FnOnce(&Workspace) -> Result<T, FileError> + Send + 'static,
    ) -> Result<T, ContextError> {
        let (WorkspaceFiles { pool, store, archiver }, namespace) =
            (self.files.clone(), target.namespace());
        let context = self.tasks.context(&namespace, &target.id).await?;
        let is_own = |it: &Context| it.workspace.ends_with(it.session_id.as_str());
        if !context.as_ref().is_none_or(is_own) {
            return Err(ContextError::SharedWorkspace);
        }
        let missing =
            if context.is_some() { ContextError::NoWorkspace } else { ContextError::NoContext };
        let workspace =
            context.zip(pool.home(&namespace)).map(|(it, home)| home.workspace(&it.workspace));
        if let Some(workspace) = workspace.filter(|it| it.location().symlink_metadata().is_ok()) {
            return blocking(move || reader(&workspace)).await.map_err(ContextError::NoFile);
        }
        // Only a task puts it back in place, since that also restores the conversation.
        let Some(archiver) = archiver else { return Err(missing) };
        let (key, folder) = (
            ContextKey::new(&namespace, &target.id),
            store.drafts()?.join(Uuid::new_v4().to_string()),
        );
        to_completion(async move {
            let unpacked = archiver.unpack_into(key, &folder).await;
            blocking(move || {
                let read = match unpacked {
                    Ok(true) => reader(&Workspace::shared_by_sandboxes(&folder))
                        .map_err(ContextError::NoFile),
                    Ok(false) => Err(missing),
                    Err(error) => Err(error.into()),
                };
                remove_tree(&folder).map_err(Into::into).and(read)
            })
            .await
        })
        .await
    }
}

fn relative(path: &[u8]) -> Result<PathBuf, ContextError> {
    let parts =
        Path::new(OsStr::from_bytes(path)).components().filter(|it| *it != Component::CurDir);
    let name = |part| matches!(part, Component::Normal(_)).then_some(part);
    let problem = "a path must be relative to the workspace, and have no ..";
    parts.map(name).collect::<Option<_>>().ok_or_else(|| ContextError::Invalid(problem.to_owned()))
}

/// From the context's path.
fn url_path(path: &Path) -> String {
    let segments = Vec::from_iter(path.iter().map(|name| path_segment(name.as_bytes())));
    format!("/files/{}", segments.join("/"))
}

fn describe(Listed { path, metadata }: Listed, base: &str) -> WorkspaceFile {
    let kind = match metadata {
        Some(file) if file.is_file() => Kind::File {
            bytes: file.len(),
            modified_at: Timestamp(file.mtime().saturating_mul(1000)),
            url: format!("{base}{}", url_path(&path)),
        },
        Some(link) if link.is_symlink() => Kind::Link,
        Some(_) => Kind::Other,
        None => Kind::Unreadable,
    };
    WorkspaceFile { path: path.to_string_lossy().into(), kind }
}

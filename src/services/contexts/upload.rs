//! Takes a git bundle that is too large for a message. It goes straight to disk.

use std::fmt::Display;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use reqwest::Method;
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_util::io::ReaderStream;

use super::{Answer, ContextError, Contexts, Target};
use crate::actors::cluster::Subject;
use crate::domain::context::Namespace;
use crate::git::is_bundle;
use crate::locks::KeyedLocks;
use crate::offload::blocking;
use crate::stores::bundles::Bundles;
use crate::stores::files::FileStore;
use crate::stores::redis::Claim;

/// Each of these is for one caller at one agent.
const UPLOADS_AT_ONCE: u32 = 16;
/// Times `limits.repo_bytes`.
const WAITING_FACTOR: u64 = 4;
const LONGEST_SILENCE: Duration = Duration::from_mins(1);
const CHUNK_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub struct BundleUploads {
    bundles: Bundles,
    files: FileStore,
    pub max_bytes: u64,
    turns: KeyedLocks<Namespace>,
}

impl BundleUploads {
    pub fn new(bundles: Bundles, files: FileStore, max_bytes: u64) -> Self {
        Self { bundles, files, max_bytes, turns: KeyedLocks::shared_by(UPLOADS_AT_ONCE) }
    }

    async fn receive(
        &self,
        mut body: impl Stream<Item = Result<Bytes, impl Display>> + Unpin,
    ) -> Result<NamedTempFile, ContextError> {
        let broken = |cause| ContextError::Invalid(format!("the body could not be read: {cause}"));
        let silent = |_| broken(format!("nothing came for {LONGEST_SILENCE:?}"));
        let (draft, mut room) = (self.files.draft()?, self.max_bytes);
        let mut file = tokio::fs::File::from_std(draft.as_file().try_clone()?);
        while let Some(chunk) = timeout(LONGEST_SILENCE, body.next()).await.map_err(silent)? {
            let chunk = chunk.map_err(|error| broken(error.to_string()))?;
            room = room
                .checked_sub(chunk.len() as u64)
                .ok_or(ContextError::TooLarge(self.max_bytes))?;
            file.write_all(&chunk).await?;
        }
        file.flush().await?;
        match is_bundle(draft.path())? {
            true => Ok(draft),
            false => Err(ContextError::Invalid("the body is not a git bundle".to_owned())),
        }
    }
}

impl Contexts {
    /// In a cluster it claims the context, so that its message comes to where the bundle is.
    pub async fn upload(
        &self,
        target: &Target<'_>,
        body: impl Stream<Item = Result<Bytes, impl Display>> + Unpin,
    ) -> Result<Answer<()>, ContextError> {
        let (uploads, namespace, id) = (&self.uploads, target.namespace(), target.id.clone());
        let crowded = ContextError::Busy("too many of your uploads are in progress");
        let _turn = uploads.turns.try_share(&namespace).ok_or(crowded)?;
        let (bundles, owner) = (uploads.bundles.clone(), namespace.clone());
        let waiting = blocking(move || {
            bundles.remove_expired();
            bundles.bytes_of(&owner)
        });
        if waiting.await >= uploads.max_bytes.saturating_mul(WAITING_FACTOR) {
            return Err(ContextError::Busy("too many of your uploads wait for their messages"));
        }
        let draft = uploads.receive(body).await?;
        if let Some(cluster) = &self.cluster {
            let claim = cluster.take(Subject::context(&namespace, &id), Claim::default()).await?;
            if let Some(peer) = cluster.peer(&claim.node) {
                let chunks =
                    ReaderStream::with_capacity(tokio::fs::File::open(&draft).await?, CHUNK_BYTES);
                let body = reqwest::Body::wrap_stream(chunks);
                return self
                    .pass_on(&peer, target, (Method::PUT, "/bundle"), |it| it.body(body))
                    .await;
            }
        }
        let bundles = uploads.bundles.clone();
        Ok(Answer::Local(blocking(move || bundles.add(&namespace, &id, draft)).await?))
    }
}

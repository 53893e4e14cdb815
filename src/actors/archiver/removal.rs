//! Deletes archives: each with its task, and a context's newest with the context.

use super::Archiver;
use super::actor::Command;
use crate::actors::mailbox::ask;
use crate::domain::task::Context;
use crate::stores::StoreError;
use crate::stores::gcs::{ArchiveId, ContextKey};

impl Archiver {
    /// False, with nothing done, while the context has an upload to come.
    pub async fn remove_archive(
        &self,
        context: &Context,
        archive: &ArchiveId,
    ) -> Result<bool, StoreError> {
        let key = ContextKey::of(context);
        let _lock = self.locks.acquire(&key).await;
        if ask(&self.actor, |reply| Command::Newest(key.clone(), reply)).await?.is_some() {
            return Ok(false);
        }
        if self.newest_in_bucket(&key).await?.as_ref() != Some(archive) {
            self.archives.delete(archive).await?;
            return Ok(true);
        }
        if let Some(older) = self.kept.get(&key).await?.filter(|kept| kept != archive) {
            self.archives.delete(&older).await?;
        }
        self.kept.set(&key, Some(archive)).await.map(|()| true)
    }

    /// `others` are those of its tasks. Afterwards nothing brings the context's workspace or history back.
    /// False if the bucket had nothing that would have.
    pub async fn remove_context(
        &self,
        context: &Context,
        others: &[ArchiveId],
    ) -> Result<bool, StoreError> {
        self.forget(context).await;
        let key = ContextKey::of(context);
        let _lock = self.locks.acquire(&key).await;
        let (newest, kept) = (self.newest_in_bucket(&key).await?, self.kept.get(&key).await?);
        for archive in others.iter().chain(&kept).chain(&newest) {
            self.archives.delete(archive).await?;
        }
        self.archives.delete_pointer(&key).await?;
        self.kept.set(&key, None).await.map(|()| newest.is_some())
    }

    async fn newest_in_bucket(&self, key: &ContextKey) -> Result<Option<ArchiveId>, StoreError> {
        match self.archives.newest(key).await {
            Err(crate::stores::gcs::GcsError::Unreadable { .. }) => Ok(None),
            found => Ok(found?),
        }
    }
}

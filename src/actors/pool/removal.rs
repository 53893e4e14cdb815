//! What retention needs of a home: sessions that no worker has or gets, or no worker at all.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::actor::Command;
use super::home::Home;
use super::housekeeping::Moving;
use crate::actors::mailbox::{Stopped, ask};
use crate::dsh::DshError;
use crate::ids::SessionId;
use crate::sandbox::folder::CallerFolder;

const POLL: Duration = Duration::from_millis(50);

impl Home {
    /// Its dsh home, and its sandbox if it has one. `None` for an attached dsh.
    pub fn folders(&self) -> Option<(PathBuf, Option<CallerFolder>)> {
        Some((self.launch.as_ref()?.home.clone(), self.confinement().map(|it| it.folder.clone())))
    }

    /// Whether it has no worker, and its last one did not stop idle and swept.
    pub fn needs_check(&self) -> bool {
        self.is_launched() && self.workers().is_empty() && !super::lifecycle::is_settled(self)
    }

    pub async fn pause_sweeps(&self) -> impl Sized {
        self.sweeps.write().await
    }

    /// Hold it until the prompt that names the uploads is sent.
    pub async fn uploading(&self) -> impl Sized {
        self.uploads.read().await
    }

    /// It waits for a moment without any, so that a slow upload holds up no other.
    pub async fn pause_uploads(&self) -> impl Sized {
        loop {
            match self.uploads.try_write() {
                Ok(paused) => return paused,
                Err(_) => sleep(POLL).await,
            }
        }
    }

    /// Returns those of the sessions that no worker has any more. Their leases wait until the first result is
    /// dropped. `by_force` also ends their turns, jobs and schedules.
    pub async fn withdraw(
        self: &Arc<Self>,
        roots: Vec<SessionId>,
        by_force: bool,
    ) -> Result<(Moving, HashSet<SessionId>), DshError> {
        let reserved = ask(&self.pool, |reply| Command::Withdraw {
            home: self.clone(),
            roots,
            by_force,
            reply,
        });
        let mut moving = reserved.await.map_err(|_| DshError::NotRunning)?;
        let mut free = HashSet::from_iter(moving.sessions.iter().cloned());
        for worker in self.workers().into_iter().filter(|_| !moving.sessions.is_empty()) {
            let client = &worker.link.connection()?.client;
            let unloaded = match by_force {
                true => client.end_sessions(&moving.sessions).await?,
                false => client.unload(&moving.sessions, None).await?,
            };
            free.retain(|root| !unloaded.kept.contains(root) && !unloaded.scheduled.contains(root));
        }
        moving.kept.retain(|root| !free.contains(root));
        Ok((moving, free))
    }

    /// Stops its workers. None starts until the result is dropped.
    pub async fn suspend(self: &Arc<Self>) -> Result<Arc<()>, Stopped> {
        let suspension = Arc::new(());
        while !ask(&self.pool, |reply| {
            Command::Suspend(self.clone(), Arc::downgrade(&suspension), reply)
        })
        .await?
        {
            sleep(POLL).await;
        }
        Ok(suspension)
    }
}

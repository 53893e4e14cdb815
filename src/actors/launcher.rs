//! Keeps a launched dsh running, and tells the link where it is.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tracing::error;

use super::link::Dsh;
use crate::dsh::process::{Launch, LaunchError, Process};
use crate::dsh::sign_in::Endpoint;
use crate::metrics::Metrics;
use crate::retry::Backoff;

/// A dsh that ran this long was not in a crash loop.
const STEADY: Duration = Duration::from_secs(30);

pub struct Launcher {
    stop: oneshot::Sender<()>,
    stopped: JoinHandle<()>,
}

impl Launcher {
    /// Returns once dsh serves. A first start that fails is an error; later ones are tried again.
    pub async fn start(
        launch: Launch,
        dsh: Dsh,
        metrics: Arc<Metrics>,
    ) -> Result<Self, LaunchError> {
        let mut process = Process::spawn(&launch)?;
        announce(&mut process, &dsh).await?;
        let (stop, told_to_stop) = oneshot::channel();
        let stopped = actix::spawn(async move {
            let mut current = Some(process);
            tokio::select! {
                () = keep_running(&mut current, &launch, &dsh, &metrics) => {}
                _ = told_to_stop => dsh.set_endpoint(None),
            }
            if let Some(process) = current {
                process.stop().await;
            }
        });
        Ok(Self { stop, stopped })
    }

    pub async fn stop(self) {
        drop(self.stop);
        let _ = self.stopped.await;
    }
}

async fn announce(process: &mut Process, dsh: &Dsh) -> Result<(), LaunchError> {
    dsh.set_endpoint(Some(Endpoint { url: process.url().await?, cookie_file: None }));
    Ok(())
}

async fn keep_running(
    current: &mut Option<Process>,
    launch: &Launch,
    dsh: &Dsh,
    metrics: &Metrics,
) {
    let mut backoff = Backoff::default();
    loop {
        let started = Instant::now();
        let run = async {
            let process = match current {
                Some(process) => process,
                None => {
                    let process = current.insert(Process::spawn(launch)?);
                    announce(process, dsh).await?;
                    process
                }
            };
            Ok(process.ended().await)
        };
        let (Ok(cause) | Err::<_, LaunchError>(cause)) = run.await;
        *current = None;
        dsh.set_endpoint(None);
        metrics.dsh_restarts.inc();
        if started.elapsed() >= STEADY {
            backoff.reset();
        }
        let wait = backoff.next_wait();
        error!(restart_in = ?wait, "{cause}");
        tokio::time::sleep(wait).await;
    }
}

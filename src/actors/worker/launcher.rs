//! Keeps a launched dsh running, and tells the link where it is.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::oneshot;
use tracing::error;

use super::link::Link;
use crate::actors::group::ActorGroup;
use crate::actors::mailbox::ask;
use crate::dsh::process::{Launch, LaunchError, Process};
use crate::dsh::sign_in::Endpoint;
use crate::metrics::Metrics;
use crate::retry::Backoff;

/// A dsh that ran this long was not in a crash loop.
const STEADY: Duration = Duration::from_secs(30);

/// The handle on the launcher.
pub struct Launcher(Addr<LauncherActor>);

impl Launcher {
    /// Returns once dsh serves. A first start that fails is an error; later ones are tried again.
    pub async fn start(
        group: &ActorGroup,
        launch: Launch,
        link: Link,
        metrics: Arc<Metrics>,
    ) -> Result<Self, LaunchError> {
        let mut process = Process::spawn(&launch)?;
        announce(&mut process, &link).await?;
        Ok(Self(group.start("launcher of dsh", |ctx| {
            let (stop, told_to_stop) = oneshot::channel::<oneshot::Sender<()>>();
            ctx.spawn(fut::wrap_future(async move {
                let mut current = Some(process);
                let done = tokio::select! {
                    () = keep_running(&mut current, &launch, &link, &metrics) => return,
                    done = told_to_stop => done,
                };
                link.set_endpoint(None);
                if let Some(process) = current {
                    process.stop().await;
                }
                drop(done);
            }));
            LauncherActor { stop: Some(stop) }
        })))
    }

    /// Returns once dsh has ended.
    pub async fn stop(&self) {
        let _ = ask(&self.0, Stop).await;
    }
}

struct LauncherActor {
    stop: Option<oneshot::Sender<oneshot::Sender<()>>>,
}

impl Actor for LauncherActor {
    type Context = Context<Self>;
}

/// Its sender is dropped when dsh has ended.
#[derive(Message)]
#[rtype("()")]
struct Stop(oneshot::Sender<()>);

impl Handler<Stop> for LauncherActor {
    type Result = ();

    fn handle(&mut self, Stop(done): Stop, _: &mut Context<Self>) {
        self.stop.take().map(|stop| stop.send(done));
    }
}

async fn announce(process: &mut Process, link: &Link) -> Result<(), LaunchError> {
    link.set_endpoint(Some(Endpoint { url: process.url().await?, cookie_file: None }));
    Ok(())
}

async fn keep_running(
    current: &mut Option<Process>,
    launch: &Launch,
    link: &Link,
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
                    announce(process, link).await?;
                    process
                }
            };
            Ok(process.ended().await)
        };
        let (Ok(cause) | Err::<_, LaunchError>(cause)) = run.await;
        *current = None;
        link.set_endpoint(None);
        metrics.dsh_restarts.inc();
        if started.elapsed() >= STEADY {
            backoff.reset();
        }
        let wait = backoff.next_wait();
        error!(restart_in = ?wait, "{cause}");
        tokio::time::sleep(wait).await;
    }
}

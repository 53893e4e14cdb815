//! The whole relay in this process, for faults that cannot be caused from outside.

use std::net::TcpListener;

use super::*;
use crate::actors::group::ActorFailure;
use crate::actors::pool::DshSource;
use crate::config::Config;
use crate::secret::Secret;
use crate::testing::soon;

type Fault = fn(&Actors);

/// Serves until `fault` has had its effect.
async fn serve_with(fault: Fault) -> Result<(), StartError> {
    let folder = tempfile::tempdir().unwrap();
    let (config, reloadable) =
        Config { data_dir: folder.path().to_owned(), ..Config::default() }.split();
    let (_reloaded, settings) = watch::channel(Arc::new(reloadable));
    let actors =
        Actors::start(Arc::new(config), settings, vec![DshSource::Disabled]).await.unwrap();
    let api = api::assemble(&actors, Secret::new("token"), false).unwrap();
    let listeners = http::Listeners { http: TcpListener::bind("127.0.0.1:0").unwrap(), grpc: None };
    let stopping = CancellationToken::new();
    let servers = http::serve(listeners, api, &stopping).unwrap();
    fault(&actors);
    soon(serve_until(std::future::pending(), servers, stopping, &actors)).await
}

#[actix::test]
async fn a_panic_in_an_actor_that_the_relay_needs_stops_it_with_an_error() {
    let faults: [(Fault, &str); 3] = [
        (|actors| actors.pool.first().base.workers()[0].link.panic(), "link to dsh"),
        (|actors| actors.registry.panic(), "registry"),
        (|actors| actors.storage.journal.panic(), "journal's writer"),
    ];
    for (fault, name) in faults {
        let ended = serve_with(fault).await;
        assert!(
            matches!(ended, Err(StartError::Actor(ActorFailure(failed))) if failed == name),
            "{ended:?}"
        );
    }
}

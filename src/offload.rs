//! Keeps work on large values off the threads that carry deltas.

use tokio::task::spawn_blocking;

/// Parsing or encoding this much takes about as long as waking another thread twice.
const LARGE_BYTES: usize = 128 << 10;

/// Runs `work`, whose time grows with `bytes`, on a blocking thread if that is worth it.
pub async fn if_large<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if bytes < LARGE_BYTES { work() } else { blocking(work).await }
}

/// A panic goes on in the caller, as if the work had run there.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is stopping.
        Err(Err(_)) => std::future::pending().await,
    }
}

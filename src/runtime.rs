//! Actix drops a thread's last tasks outside their runtime, where one that holds a database connection panics.

use tokio::runtime::Handle;

struct EnterOnDrop(Handle);

impl Drop for EnterOnDrop {
    fn drop(&mut self) {
        // For the rest of the thread's life.
        std::mem::forget(self.0.enter());
    }
}

/// Has the tasks that this thread spawns from now on dropped inside the runtime. The oldest task is dropped first.
pub fn keep_until_thread_ends() {
    let entering = EnterOnDrop(Handle::current());
    actix::spawn(async move {
        let _entering = entering;
        std::future::pending::<()>().await;
    });
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    struct Reporter(mpsc::Sender<bool>);

    impl Drop for Reporter {
        fn drop(&mut self) {
            self.0.send(Handle::try_current().is_ok()).unwrap();
        }
    }

    #[actix::test]
    async fn a_stopped_threads_tasks_are_dropped_inside_the_runtime() {
        let (thread, (sender, had_runtime)) = (actix::Arbiter::new(), mpsc::channel());
        thread.spawn_fn(|| {
            keep_until_thread_ends();
            actix::spawn(async {
                let _reporter = Reporter(sender);
                actix::Arbiter::current().stop();
                std::future::pending::<()>().await;
            });
        });
        thread.join().unwrap();
        assert!(had_runtime.recv().unwrap());
    }
}

//! Buckets for a relay: on a mock that can fail, or on gcp-storage-emulator.

mod mock;

pub use mock::{ACCESS_TOKEN, BUCKET, MockGcs};

use super::*;

impl MockGcs {
    pub fn serve(&self, setup: Setup) -> Setup {
        setup.set("tasks.gcs.bucket", BUCKET).set("tasks.gcs.endpoint", &self.url)
    }
}

/// Gives the relay a fresh bucket on the emulator that `scripts/test-all` starts.
pub fn gcs_emulator(setup: Setup) -> Setup {
    let url = std::env::var("RELAY_TEST_GCS_URL").expect("RELAY_TEST_GCS_URL is not set");
    let bucket = format!("b-{}", unique());
    let create = || async {
        let request = http().post(format!("{url}/storage/v1/b")).json(&json!({"name": bucket}));
        request.send().await.unwrap().error_for_status().unwrap();
    };
    // The caller's thread is in a runtime already.
    std::thread::scope(|scope| _ = scope.spawn(|| actix::System::new().block_on(create())));
    setup.set("tasks.gcs.bucket", &bucket).set("tasks.gcs.endpoint", &url)
}

use bytes::Bytes;

use super::*;
use crate::a2a::{Content, Part};
use crate::testing::{Stores, submitted};

fn store(files: &FileStore, bytes: &'static str) -> FileContent {
    let mut content = FileContent::from(Bytes::from(bytes));
    files.store_all([&mut content].into_iter()).unwrap();
    content
}

#[actix::test]
async fn a_file_stays_for_as_long_as_a_pin_or_a_task_has_it() {
    let stores = Stores::open().await;
    let remove_unused = async || stores.files.remove_all_unused(None).await.unwrap();
    let (content, again) = (store(&stores.files, "abc"), store(&stores.files, "abc"));
    let path = stores.files.path(&content.as_stored().unwrap().sha256);
    assert!(path.ends_with("ba/ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"));
    drop(again);
    assert_eq!(remove_unused().await, Removed::default());

    let mut record = submitted("t");
    Arc::make_mut(&mut record.task.history[0]).parts.push(Part::new(Content::Raw(content), ""));
    let unpinned: TaskRecord =
        serde_json::from_str(&serde_json::to_string(&record).unwrap()).unwrap();
    drop(record);
    stores.save(&unpinned).await;
    assert_eq!(remove_unused().await, Removed::default());

    stores.tasks.remove(&[unpinned]).await.unwrap();
    assert_eq!((remove_unused().await, path.exists()), (Removed { files: 1, bytes: 3 }, false));
}

#[actix::test]
async fn a_file_that_was_cut_short_is_mended_when_it_comes_again() {
    let stores = Stores::open().await;
    let path = stores.files.path(&store(&stores.files, "abc").as_stored().unwrap().sha256);
    fs::write(&path, "a").unwrap();
    store(&stores.files, "abc");
    assert_eq!(fs::read_to_string(path).unwrap(), "abc");
}

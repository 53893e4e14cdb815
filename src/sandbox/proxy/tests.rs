use super::*;

pub fn account() -> Account {
    Account {
        namespace: Namespace::default(),
        metrics: Arc::default(),
        uploads: None,
        capture: None,
    }
}

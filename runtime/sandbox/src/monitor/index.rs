//! Finding by name what leases keep alive.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

pub struct Index<T>(Mutex<HashMap<String, Weak<T>>>);

impl<T> Index<T> {
    pub fn entries(&self) -> MutexGuard<'_, HashMap<String, Weak<T>>> {
        super::lock(&self.0)
    }

    pub fn get(&self, name: &str) -> Option<Arc<T>> {
        self.entries().get(name)?.upgrade()
    }

    pub fn add(&self, name: String, value: Arc<T>) -> Arc<T> {
        let mut entries = self.entries();
        entries.retain(|_, value| value.strong_count() > 0);
        entries.insert(name, Arc::downgrade(&value));
        value
    }
}

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

//! Events for containerd, which arrive in the order of their making, also across its restart.

use std::time::{Duration, Instant};
use std::{env, thread};

use containerd_shim::Result;
use containerd_shim::event::Event;
use containerd_shim::protos::ttrpc::context;
use containerd_shim::publisher::RemotePublisher;
use crossbeam_channel::{Sender, bounded};

/// While containerd is away, so many events wait. It asks for each task's state when it is back.
const BACKLOG: usize = 1024;
/// How long containerd may be away before an event is dropped.
const PATIENCE: Duration = Duration::from_secs(120);
const ATTEMPT: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(250);

type Delivery = Box<dyn Fn(&RemotePublisher, &str) -> Result<()> + Send>;

enum Item {
    Event(Instant, Delivery),
    /// Is dropped once all before it has been delivered.
    Mark(Sender<()>),
}

#[derive(Clone)]
pub struct Events(Sender<Item>);

impl Events {
    pub fn new(mut publisher: RemotePublisher, namespace: String) -> Self {
        let (sender, items) = bounded(BACKLOG);
        let reconnect = || RemotePublisher::new(env::var("TTRPC_ADDRESS")?);
        thread::spawn(move || {
            for item in items {
                let (made, deliver) = match item {
                    Item::Event(made, deliver) => (made, deliver),
                    Item::Mark(mark) => {
                        drop(mark);
                        continue;
                    }
                };
                while let Err(error) = deliver(&publisher, &namespace) {
                    if made.elapsed() > PATIENCE {
                        log::warn!("cannot send an event to containerd: {error}");
                        break;
                    }
                    thread::sleep(PAUSE);
                    publisher = reconnect().unwrap_or(publisher);
                }
            }
        });
        Self(sender)
    }

    pub fn publish(&self, event: impl Event + Clone) {
        let deliver = move |publisher: &RemotePublisher, namespace: &str| {
            let context = context::with_duration(ATTEMPT);
            publisher.publish(context, &event.topic(), namespace, Box::new(event.clone()))
        };
        if self.0.try_send(Item::Event(Instant::now(), Box::new(deliver))).is_err() {
            log::warn!("dropping an event, because containerd has not taken the last {BACKLOG}");
        }
    }

    /// Waits a while for containerd to have all events so far.
    pub fn flush(&self) {
        let (mark, passed) = bounded(0);
        if self.0.try_send(Item::Mark(mark)).is_ok() {
            let _ = passed.recv_timeout(ATTEMPT);
        }
    }
}

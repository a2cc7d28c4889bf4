//! Runs requests on the threads that wait for them.
//!
//! The runtime has no threads of its own, so none is left after a pass or lost in a fork.

use std::pin::pin;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;

use super::Endpoint;
use super::client::Client;
use crate::error::{Error, INTERRUPT_INTERVAL, Interrupt, Kind, Result};
use crate::sys::fork::PerProcess;
use crate::sys::locked;

/// Of the threads that look up names.
const HELPER_LIFETIME: Duration = Duration::from_millis(100);

static OPEN: PerProcess<Mutex<Vec<Weak<Connection>>>> = PerProcess::new();

/// The streams of one bucket share it, with its sockets and credentials.
pub struct Connection {
    pub client: Arc<Client>,
    /// `None` only while dropping.
    runtime: Option<Runtime>,
}

impl Connection {
    pub fn to(endpoint: &Endpoint) -> Result<Arc<Self>> {
        let mut open = locked(OPEN.get());
        open.retain(|connection| connection.strong_count() > 0);
        let mut connections = open.iter().filter_map(Weak::upgrade);
        if let Some(found) = connections.find(|found| found.client.endpoint == *endpoint) {
            return Ok(found);
        }
        let runtime = Builder::new_current_thread()
            .enable_all()
            .thread_name("shmstream-lookup")
            .thread_keep_alive(HELPER_LIFETIME)
            .build()
            .map_err(|cause| Error::new(Kind::Io, format_args!("cannot go online: {cause}")))?;
        let client = Arc::new(Client::new(endpoint.clone())?);
        let connection = Arc::new(Self { client, runtime: Some(runtime) });
        open.push(Arc::downgrade(&connection));
        Ok(connection)
    }

    pub fn wait<T>(&self, future: impl Future<Output = T>, interrupt: Interrupt) -> Result<T> {
        let mut future = pin!(future);
        loop {
            // The interrupt is asked outside the runtime: it may block, or run a signal handler.
            let for_a_while = async { tokio::time::timeout(INTERRUPT_INTERVAL, &mut future).await };
            match self.runtime().block_on(for_a_while) {
                Ok(value) => return Ok(value),
                Err(_) => Error::check(interrupt)?,
            }
        }
    }

    /// The task runs while any thread waits.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        self.runtime().spawn(task)
    }

    fn runtime(&self) -> &Runtime {
        self.runtime.as_ref().expect("the connection has not been dropped")
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Without waiting for a name server that does not answer.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

//! AWS credentials from a command.
//!
//! Profiles and SSO need botocore. In a process of its own it takes neither the GIL nor memory.

use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use object_store::aws::AwsCredential;
use object_store::client::{HttpError, HttpErrorKind};
use object_store::{CredentialProvider, Error as Fault};
use serde::Deserialize;
use tokio::sync::Mutex;

use crate::sys::{SECOND, now};

/// Credentials are renewed at half of their lifetime, or this long before its end if that is later.
const MARGIN: i64 = 300 * SECOND;
const PAUSE_AFTER_FAILURE: i64 = 10 * SECOND;

#[derive(Deserialize)]
struct Printed {
    key: String,
    secret: String,
    token: Option<String>,
    /// Seconds since 1970.
    expiry: Option<f64>,
}

pub struct CommandCredentials {
    command: Vec<String>,
    /// Locked while the command runs, once for all waiting requests.
    current: Mutex<Option<Current>>,
    was_refused: AtomicBool,
}

struct Current {
    credential: Arc<AwsCredential>,
    renewal: i64,
    expiry: i64,
}

impl std::fmt::Debug for CommandCredentials {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("CommandCredentials")
    }
}

impl CommandCredentials {
    pub fn new(command: Vec<String>) -> Self {
        Self { command, current: Mutex::default(), was_refused: AtomicBool::new(false) }
    }

    /// Makes the next request renew them: another tool may have rewritten the profile.
    pub fn note_refusal(&self) {
        self.was_refused.store(true, Relaxed);
    }
}

#[async_trait]
impl CredentialProvider for CommandCredentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut current = self.current.lock().await;
        let was_refused = self.was_refused.swap(false, Relaxed);
        if let Some(current) = current.as_ref().filter(|c| now() < c.renewal && !was_refused) {
            return Ok(current.credential.clone());
        }
        let command = self.command.clone();
        match (tokio::task::spawn_blocking(move || run(&command)).await?, current.as_mut()) {
            (Ok(Printed { key, secret, token, expiry }), _) => {
                let expiry = expiry.map_or(i64::MAX, |seconds| (seconds * SECOND as f64) as i64);
                let renewal = expiry.saturating_sub(MARGIN).max(now().midpoint(expiry));
                let credential = Arc::new(AwsCredential { key_id: key, secret_key: secret, token });
                Ok(current.insert(Current { credential, renewal, expiry }).credential.clone())
            }
            (Err(_), Some(old)) if now() < old.expiry && !was_refused => {
                old.renewal = (now() + PAUSE_AFTER_FAILURE).min(old.expiry);
                Ok(old.credential.clone())
            }
            // It has worked before, so this is worth another try.
            (Err(problem), Some(old)) => {
                old.expiry = 0;
                old.renewal = 0;
                let cause = HttpError::new_boxed(HttpErrorKind::Request, problem.into());
                Err(Fault::Generic { store: "S3", source: Box::new(cause) })
            }
            (Err(problem), None) => {
                Err(Fault::Unauthenticated { path: String::new(), source: problem.into() })
            }
        }
    }
}

fn run(command: &[String]) -> Result<Printed, String> {
    let output = Command::new(&command[0]).args(&command[1..]).stdin(Stdio::null()).output();
    let output = output.map_err(|cause| format!("cannot run {}: {cause}", command[0]))?;
    serde_json::from_slice(&output.stdout).map_err(|_| {
        let problem = String::from_utf8_lossy(&output.stderr);
        problem.lines().next_back().unwrap_or("no credentials were found").to_owned()
    })
}

//! AWS credentials from a command.
//!
//! Profiles and SSO need botocore. In a process of its own it takes neither the GIL nor memory.

use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use serde::Deserialize;
use tokio::sync::Mutex;

use crate::sys::{SECOND, now};

/// Credentials are renewed at half of their lifetime, or this long before its end if that is later.
const MARGIN: i64 = 300 * SECOND;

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
    /// And when to renew them. Locked while the command runs, once for all waiting requests.
    current: Mutex<Option<(Arc<AwsCredential>, i64)>>,
    was_refused: AtomicBool,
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
        if let Some((credential, _)) =
            current.clone().filter(|(_, due)| now() < *due && !was_refused)
        {
            return Ok(credential);
        }
        let command = self.command.clone();
        let printed = tokio::task::spawn_blocking(move || run(&command)).await?;
        let Printed { key, secret, token, expiry } = printed.map_err(|problem| {
            object_store::Error::Unauthenticated { path: String::new(), source: problem.into() }
        })?;
        let expiry = expiry.map_or(i64::MAX, |seconds| (seconds * SECOND as f64) as i64);
        let due = expiry.saturating_sub(MARGIN).max(now().midpoint(expiry));
        let credential = Arc::new(AwsCredential { key_id: key, secret_key: secret, token });
        *current = Some((credential.clone(), due));
        Ok(credential)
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

//! Makes a Google Cloud Storage client from the application default credentials.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use object_store::StaticCredentialProvider;
use object_store::gcp::{GcpCredential, GcpSigningCredential, GoogleCloudStorageBuilder};
use serde::Deserialize;
use ureq::http::{Request, request::Builder};

use super::credentials::{Key, LastKey, Life, Renewing, Source, bearer_token};
use super::failure::Failure;
use super::program::Program;
use super::provider::{Client, Cloud, Learned, Provider, Settings, checked_endpoint, no_retries};
use super::transport::{Transport, Transports};
use crate::util::environment::{Variables, expand_home};
use crate::util::error::{Error, Result, file_error};
use crate::util::http::{MetadataPermit, Route};

pub(super) const CLOUD: Cloud = Cloud {
    scheme: "gs",
    server: "a Google Cloud Storage server",
    bucket: "bucket",
    key_settings: "$GOOGLE_APPLICATION_CREDENTIALS",
    endpoint_setting: "$STORAGE_EMULATOR_HOST",
    bundle_variable: "REQUESTS_CA_BUNDLE",
    unsigned_variable: "GS_NO_SIGN_REQUEST",
    permissions: "the key needs roles/storage.objectViewer to read, and roles/storage.objectUser to write",
    provider: || Box::<Google>::default(),
};

const ROLE_SWITCH: &str = "TENSORKEEP_GCP_INSTANCE_ROLE";
const LOGIN: &str = "run `gcloud auth application-default login`";

#[derive(Default)]
struct Google {
    last_key: LastKey<GcpCredential>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum CredentialsFile {
    ServiceAccount {},
    AuthorizedUser {
        client_id: String,
        client_secret: String,
        refresh_token: String,
        token_uri: Option<String>,
    },
    /// Workload identity federation and impersonation, for example.
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
struct TokenAnswer {
    access_token: String,
    expires_in: u32,
}

impl Provider for Google {
    fn client(&self, settings: &Settings, _: &Learned) -> Result<Client> {
        let endpoint = match settings.variables.get("STORAGE_EMULATOR_HOST") {
            Some(host) => checked_endpoint(&with_scheme(host), CLOUD.endpoint_setting)?,
            None => "https://storage.googleapis.com".into(),
        };
        let transports = settings.transports(None);
        let source = source(settings, &transports)?;
        let is_unsigned = source.life() == Life::NoKey;
        let credentials = Renewing::new(source, &self.last_key);
        // With credentials of ours, the library has no cause to ask the metadata service by itself.
        let api = builder(settings, transports.to_bucket())
            .with_credentials(credentials.clone())
            .with_skip_signature(is_unsigned)
            .with_base_url(&endpoint)
            .build()
            .map_err(Error::internal)?;
        Ok(Client { api: Box::new(api), credentials, endpoint, region: None })
    }
}

fn builder(settings: &Settings, transport: Transport) -> GoogleCloudStorageBuilder {
    // No URL is ever signed. The library's own source for that would be the metadata service.
    let no_signer = StaticCredentialProvider::new(GcpSigningCredential { email: String::new(), private_key: None });
    GoogleCloudStorageBuilder::new()
        .with_signing_credentials(Arc::new(no_signer))
        .with_http_connector(transport)
        .with_retry(no_retries())
        .with_bucket_name(&settings.address.bucket)
}

fn source(settings: &Settings, transports: &Transports) -> Result<Source<GcpCredential>> {
    let variables = &settings.variables;
    let no_key = || Source::fixed("nowhere", Life::NoKey, Key::new(GcpCredential { bearer: String::new() }, None));
    if settings.is_unsigned() {
        return Ok(no_key());
    }
    if let Some(path) = credentials_path(variables) {
        return from_file(settings, transports, &path);
    }
    // The library's provider goes on to the usual address when the named host fails, so it is not used.
    if let Some(permit) = MetadataPermit::if_switched_on(variables, ROLE_SWITCH) {
        let host = with_scheme(variables.get("GCE_METADATA_HOST").unwrap_or("metadata.google.internal"));
        let host = checked_endpoint(&host, "$GCE_METADATA_HOST")?;
        let url = format!("{host}/computeMetadata/v1/instance/service-accounts/default/token");
        let transport = transports.to_service(Route::Metadata(permit));
        let fetch = move || ask_for_token(&transport, Request::get(&url).header("metadata-flavor", "Google"), "");
        return Ok(Source::renewed(
            "the machine's service account",
            "check that this machine has a service account",
            fetch,
        ));
    }
    if variables.get("STORAGE_EMULATOR_HOST").is_some() {
        return Ok(no_key());
    }
    Err(settings.unusable("no credentials were found").hint(format!(
        "{LOGIN}, or set {}; to use this machine's service account, set {ROLE_SWITCH}=1; \
         to read a public bucket, set {}=1",
        CLOUD.key_settings, CLOUD.unsigned_variable
    )))
}

fn credentials_path(variables: &Variables) -> Option<PathBuf> {
    variables.path("GOOGLE_APPLICATION_CREDENTIALS").map(|path| expand_home(&path)).or_else(|| {
        let above = if cfg!(windows) { variables.path("APPDATA")? } else { expand_home("~/.config".as_ref()) };
        let directory = variables.path("CLOUDSDK_CONFIG").unwrap_or(above.join("gcloud"));
        Some(directory.join("application_default_credentials.json")).filter(|path| path.exists())
    })
}

fn from_file(settings: &Settings, transports: &Transports, path: &Path) -> Result<Source<GcpCredential>> {
    let hint = format!("check {}, or {LOGIN}", CLOUD.key_settings);
    let text = std::fs::read_to_string(path).map_err(|cause| file_error("read", path, &cause).hint(&hint))?;
    let origin = path.display().to_string();
    // The parsers' messages are not used, since they may quote the key.
    let malformed = || settings.unusable(&format!("{origin} is not a valid file of Google credentials")).hint(&hint);
    let transport = transports.to_service(Route::Usual);
    match serde_json::from_str(&text).map_err(|_| malformed())? {
        CredentialsFile::ServiceAccount {} => {
            let library =
                builder(settings, transport).with_service_account_key(text).build().map_err(|_| malformed())?;
            Ok(Source::of_library(&origin, "make a new key for the service account", library.credentials().clone()))
        }
        CredentialsFile::AuthorizedUser { client_id, client_secret, refresh_token, token_uri } => {
            let url =
                checked_endpoint(token_uri.as_deref().unwrap_or("https://oauth2.googleapis.com/token"), "token_uri")?;
            let form = url::form_urlencoded::Serializer::new(String::new())
                .extend_pairs([("grant_type", "refresh_token"), ("refresh_token", &refresh_token)])
                .extend_pairs([("client_id", client_id), ("client_secret", client_secret)])
                .finish();
            let request = move || Request::post(&url).header("content-type", "application/x-www-form-urlencoded");
            Ok(Source::renewed(origin, LOGIN, move || ask_for_token(&transport, request(), &form)))
        }
        CredentialsFile::Other => {
            let program = settings.variables.program("gcloud").ok_or_else(|| {
                let cause = format!("{origin} holds neither a service account's key nor a login");
                settings.unusable(&cause).hint("install gcloud, which tensorkeep needs for other kinds of credentials")
            })?;
            let program =
                Program::new([&program, "auth", "application-default", "print-access-token"], settings.timeout);
            let fetch = move || Ok(Key::brief(GcpCredential { bearer: bearer_token(&program.output()?)? }));
            Ok(Source::renewed(format!("gcloud with {origin}"), hint, fetch))
        }
    }
}

fn ask_for_token(transport: &Transport, request: Builder, form: &str) -> Result<Key<GcpCredential>, Failure> {
    let request = request.body(()).map_err(|_| Failure::Local("its URL is malformed".into()))?;
    let asked = SystemTime::now();
    let answer = transport.send(request.into_parts().0, form.as_bytes())?;
    let token: TokenAnswer = serde_json::from_slice(answer.body()).map_err(|_| Failure::InvalidResponse)?;
    let secret = GcpCredential { bearer: bearer_token(token.access_token.as_bytes())? };
    Ok(Key::new(secret, Some(asked + Duration::from_secs(token.expires_in.into()))))
}

fn with_scheme(host: &str) -> String {
    if host.contains("://") { host.into() } else { format!("http://{host}") }
}

//! Makes an Azure Blob Storage client from a connection string or the `AZURE_*` variables.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use object_store::ObjectStore;
use object_store::azure::{
    AzureAccessKey, AzureAuthorizer, AzureConfigKey as Setting, AzureCredential, MicrosoftAzure, MicrosoftAzureBuilder,
    split_sas,
};
use object_store::client::{HttpRequest, HttpRequestBody};
use object_store::list::PaginatedListStore;
use object_store::path::Path;
use ureq::http::Request;

use super::credentials::{Key, LastKey, Life, Renewing, Source, bearer_token, time_in};
use super::failure::Failure;
use super::program::Program;
use super::provider::{Api, Client, Cloud, Learned, Provider, Settings, checked_endpoint, no_retries};
use super::transport::{Transport, Transports};
use crate::util::error::{Error, Result};
use crate::util::http::{MetadataPermit, Route};

pub(super) const CLOUD: Cloud = Cloud {
    scheme: "az",
    server: "an Azure Blob Storage server",
    bucket: "container",
    key_settings: "$AZURE_STORAGE_CONNECTION_STRING, or $AZURE_STORAGE_ACCOUNT with $AZURE_STORAGE_KEY",
    endpoint_setting: "$AZURE_STORAGE_ACCOUNT, $AZURE_STORAGE_SERVICE_ENDPOINT or the connection string",
    bundle_variable: "REQUESTS_CA_BUNDLE",
    unsigned_variable: "AZURE_NO_SIGN_REQUEST",
    permissions: "the key needs the role Storage Blob Data Contributor; a SAS token needs the permissions rcwdl",
    provider: || Box::<Azure>::default(),
};

const ROLE_SWITCH: &str = "TENSORKEEP_AZURE_INSTANCE_ROLE";
const CONNECTION_STRING: &str = "AZURE_STORAGE_CONNECTION_STRING";
/// What `UseDevelopmentStorage=true` stands for. Microsoft publishes this key, which only its emulators take.
const EMULATOR: &str = "AccountName=devstoreaccount1;BlobEndpoint=http://127.0.0.1:10000/devstoreaccount1;\
    AccountKey=Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==";

#[derive(Default)]
struct Azure {
    last_key: LastKey<AzureCredential>,
}

/// A storage account. It comes whole from the connection string if there is one, and otherwise from the variables.
struct Account {
    origin: &'static str,
    name: String,
    endpoint: String,
    key: Option<String>,
    sas: Option<String>,
}

struct Container {
    library: MicrosoftAzure,
    url: url::Url,
    account: String,
    credentials: Arc<Renewing<AzureCredential>>,
    transport: Transport,
}

impl Provider for Azure {
    fn client(&self, settings: &Settings, _: &Learned) -> Result<Client> {
        let (account, transports) = (Account::find(settings)?, settings.transports(None));
        let credentials = Renewing::new(source(settings, &account, &transports)?, &self.last_key);
        let transport = transports.to_bucket();
        // With credentials of ours, the library has no cause to look for a managed identity by itself.
        let library = builder(settings, &account, transport.clone())
            .with_credentials(credentials.clone())
            .with_skip_signature(settings.is_unsigned())
            .build()
            .map_err(Error::internal)?;
        let url = format!("{}/{}", account.endpoint, settings.address.bucket).parse().map_err(Error::internal)?;
        let api = Container { library, url, account: account.name, credentials: credentials.clone(), transport };
        Ok(Client { api: Box::new(api), credentials, endpoint: account.endpoint, region: None })
    }
}

impl Api for Container {
    fn objects(&self) -> &dyn ObjectStore {
        &self.library
    }

    fn listings(&self) -> &dyn PaginatedListStore {
        &self.library
    }

    /// The library deletes through a batch request, whose inner refusals cannot be told apart or retried.
    fn delete(&self, path: &Path) -> Result<(), Failure> {
        let unsent = || Failure::Local("the request cannot be signed".into());
        let mut url = self.url.clone();
        url.path_segments_mut().map_err(|()| unsent())?.extend(path.parts());
        let mut request: HttpRequest =
            Request::delete(url.as_str()).body(HttpRequestBody::empty()).map_err(|_| unsent())?;
        let secret = self.credentials.secret()?;
        AzureAuthorizer::new(&secret, &self.account).try_authorize(&mut request).map_err(|_| unsent())?;
        self.transport.send(request.into_parts().0, &[]).map(drop)
    }
}

impl Account {
    fn find(settings: &Settings) -> Result<Self> {
        let variables = &settings.variables;
        let (origin, fields) = match variables.get(CONNECTION_STRING) {
            Some(text) => ("the connection string", fields_of(text)?),
            None => {
                let names: [(&str, &[&str]); 4] = [
                    ("accountname", &["AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"]),
                    ("accountkey", &["AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY"]),
                    ("sharedaccesssignature", &["AZURE_STORAGE_SAS_TOKEN"]),
                    ("blobendpoint", &["AZURE_STORAGE_SERVICE_ENDPOINT"]),
                ];
                let found = names.iter().filter_map(|(field, names)| Some(((*field).into(), variables.first(names)?)));
                ("the environment", found.collect())
            }
        };
        let get = |field: &str| fields.get(field).copied();
        let (name, key) = (get("accountname"), get("accountkey"));
        if name.is_some_and(|name| !name.bytes().all(|byte| byte.is_ascii_alphanumeric())) {
            return Err(Error::invalid(format!("the account name in {origin} may hold only letters and digits"))
                .hint("give the name alone, not its URL"));
        }
        let endpoint = match (get("blobendpoint"), name) {
            // Only signing with the account's key needs its name.
            (Some(endpoint), _) if name.is_some() || key.is_none() => endpoint.into(),
            (_, Some(name)) => {
                let scheme = get("defaultendpointsprotocol").unwrap_or("https");
                format!("{scheme}://{name}.blob.{}", get("endpointsuffix").unwrap_or("core.windows.net"))
            }
            _ => {
                let cause = format!("{origin} does not name a storage account");
                return Err(settings.unusable(&cause).hint(format!("set {}", CLOUD.key_settings)));
            }
        };
        Ok(Self {
            origin,
            name: name.unwrap_or_default().into(),
            endpoint: checked_endpoint(&endpoint, "BlobEndpoint or $AZURE_STORAGE_SERVICE_ENDPOINT")?,
            key: key.map(Into::into),
            sas: get("sharedaccesssignature").map(Into::into),
        })
    }
}

/// The fields of a connection string, by their names in lower case.
fn fields_of(text: &str) -> Result<HashMap<String, &str>> {
    let parts = text.split(';').map(str::trim).filter(|part| !part.is_empty());
    let fields = parts.map(|part| part.split_once('=').map(|(name, value)| (name.to_ascii_lowercase(), value)));
    let mut fields: HashMap<_, _> = fields.collect::<Option<_>>().ok_or_else(|| {
        Error::invalid(format!("${CONNECTION_STRING} has a part that is not NAME=VALUE"))
            .hint("copy it again, in quotes")
    })?;
    fields.retain(|_, value| !value.is_empty());
    match fields.get("usedevelopmentstorage") {
        Some(value) if value.eq_ignore_ascii_case("true") => fields_of(EMULATOR),
        _ => Ok(fields),
    }
}

fn builder(settings: &Settings, account: &Account, transport: Transport) -> MicrosoftAzureBuilder {
    MicrosoftAzureBuilder::new()
        .with_http_connector(transport)
        .with_retry(no_retries())
        .with_account(&account.name)
        .with_endpoint(account.endpoint.clone())
        .with_container_name(&settings.address.bucket)
}

fn source(settings: &Settings, account: &Account, transports: &Transports) -> Result<Source<AzureCredential>> {
    let (origin, variables) = (account.origin, &settings.variables);
    let malformed = |what| settings.unusable(&format!("the {what} from {origin} is malformed")).hint("copy it again");
    if settings.is_unsigned() {
        return Ok(Source::fixed("nowhere", Life::NoKey, Key::new(AzureCredential::SASToken(Vec::new()), None)));
    }
    if let Some(key) = &account.key {
        let key = AzureAccessKey::try_new(key).map_err(|_| malformed("account key"))?;
        return Ok(Source::fixed(origin, Life::Permanent, Key::new(AzureCredential::AccessKey(key), None)));
    }
    if let Some(sas) = &account.sas {
        let pairs = split_sas(sas).map_err(|_| malformed("SAS token"))?;
        let expires = pairs.iter().find(|(name, _)| name == "se").and_then(|(_, time)| expiry_in(time));
        return Ok(Source::fixed(origin, Life::Temporary, Key::new(AzureCredential::SASToken(pairs), expires)));
    }
    // Each kind is named to the library, which would otherwise end at the managed identity.
    let of_library = |kind: &str, route, origin, hint, given: &[(Setting, Option<&str>)]| {
        let start = builder(settings, account, transports.to_service(route)).with_credential_type(kind);
        let given = given.iter().filter_map(|(setting, value)| Some((*setting, (*value)?)));
        let built = given.fold(start, |builder, (setting, value)| builder.with_config(setting, value)).build();
        Ok(Source::of_library(origin, hint, built.map_err(Error::internal)?.credentials().clone()))
    };
    let (client, tenant) = (variables.get("AZURE_CLIENT_ID"), variables.get("AZURE_TENANT_ID"));
    let (secret, token_file) = (variables.get("AZURE_CLIENT_SECRET"), variables.get("AZURE_FEDERATED_TOKEN_FILE"));
    if secret.or(token_file).is_some() {
        let is_tenant = |tenant: &str| tenant.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
        if client.is_none() || !tenant.is_some_and(is_tenant) {
            return Err(settings
                .unusable("the Azure client id or tenant id is missing or not valid")
                .hint("set $AZURE_CLIENT_ID and $AZURE_TENANT_ID"));
        }
        let authority = variables.get("AZURE_AUTHORITY_HOST").map(|host| {
            let scheme = if host.contains("://") { "" } else { "https://" };
            checked_endpoint(&format!("{scheme}{host}"), "$AZURE_AUTHORITY_HOST")
        });
        let authority = authority.transpose()?;
        let given = [
            (Setting::ClientId, client),
            (Setting::AuthorityId, tenant),
            (Setting::AuthorityHost, authority.as_deref()),
            (Setting::ClientSecret, secret),
            (Setting::FederatedTokenFile, token_file),
        ];
        let (kind, origin, hint) = match secret {
            Some(_) => (
                "client_secret",
                "the service principal",
                "check $AZURE_CLIENT_SECRET, $AZURE_CLIENT_ID and $AZURE_TENANT_ID",
            ),
            None => (
                "workload_identity",
                "the workload identity",
                "check $AZURE_FEDERATED_TOKEN_FILE, and that the identity trusts the token's issuer",
            ),
        };
        return of_library(kind, Route::Usual, origin, hint, &given);
    }
    if let Some(permit) = MetadataPermit::if_switched_on(variables, ROLE_SWITCH) {
        let endpoint = variables.get("IDENTITY_ENDPOINT").map(|url| checked_endpoint(url, "$IDENTITY_ENDPOINT"));
        let endpoint = endpoint.transpose()?;
        let given = [(Setting::ClientId, client), (Setting::MsiEndpoint, endpoint.as_deref())];
        let hint = "check that this machine has a managed identity; if it has several, set $AZURE_CLIENT_ID";
        return of_library("managed_identity", Route::Metadata(permit), "the managed identity", hint, &given);
    }
    let hint = format!(
        "run `az login`, or set {}; to use this machine's managed identity, set {ROLE_SWITCH}=1",
        CLOUD.key_settings
    );
    let Some(program) = variables.program("az") else {
        return Err(settings.unusable("no credentials were found").hint(hint));
    };
    let arguments = "account get-access-token --resource https://storage.azure.com/ --query accessToken --output tsv";
    let program = Program::new(std::iter::once(&*program).chain(arguments.split(' ')), settings.timeout);
    let fetch = move || Ok(Key::brief(AzureCredential::BearerToken(bearer_token(&program.output()?)?)));
    Ok(Source::renewed("the Azure CLI", hint, fetch))
}

/// A SAS token ends at a time, or at the start of a day.
fn expiry_in(text: &str) -> Option<SystemTime> {
    time_in(text).or_else(|| time_in(&format!("{text}T00:00Z")))
}

"""Whether a launch could work, found without changing anything."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from provisioners.errors import CloudError, NoLogin, NotOffered
from provisioners.gcp import buckets, identity, images, quotas, subnets
from provisioners.gcp.catalog import Catalog
from provisioners.gcp.faults import Fault, grant_command
from provisioners.gcp.login import CHOOSE_PROJECT, LOG_IN, NoProject
from provisioners.gcp.permissions import RUNNING, SETTING_UP
from provisioners.gcp.rest import Rest
from provisioners.gcp.shapes import shapes
from provisioners.types import Check, Need, Offer, Settings


class Doctor:
    def __init__(self, rest: Rest, catalog: Catalog, settings: Settings) -> None:
        self._rest = rest
        self._catalog = catalog
        self._settings = settings

    def checks(self, need: Need, sources: Sequence[str]) -> list[Check]:
        try:
            self._rest.login.headers()
            login = Check("login", "ok", f"project {self._rest.login.project}")
        except CloudError as error:
            return [self._failure("login", error)]
        region = self._catalog.regions(need)[0]
        probes: dict[str, Callable[[], Check]] = {
            "permissions": self._permissions,
            "network": lambda: self._network(region),
            "image": lambda: Check("image", "ok", images.resolve(self._rest, sources)),
            "bucket": lambda: self._bucket(region),
            "quota": lambda: self._quota(need),
        }

        def attempt(subject: str) -> Check:
            try:
                return probes[subject]()
            except (Fault, CloudError) as error:
                return self._failure(subject, error)

        with ThreadPoolExecutor(len(probes)) as pool:
            return [login, *pool.map(attempt, probes)]

    def _failure(self, subject: str, error: Fault | CloudError) -> Check:
        if isinstance(error, Fault):
            return Check(subject, "failed", error.message, error.cure(self._rest.login.project))
        cure = None
        if isinstance(error, NoLogin):
            cure = CHOOSE_PROJECT if isinstance(error, NoProject) else LOG_IN
        elif subject == "image":
            cure = images.LIST
        return Check(subject, "failed", str(error), cure)

    def _permissions(self) -> Check:
        project = self._rest.login.project
        asked = [name for names in (*RUNNING.values(), *SETTING_UP.values()) for name in names]
        path = f"projects/{project}:testIamPermissions"
        reply = self._rest.send("cloudresourcemanager", "POST", path, {"permissions": asked})
        lacking = set(asked) - set(reply.get("permissions", ()))

        def roles(table: dict[str, tuple[str, ...]]) -> list[str]:
            return [role for role, names in table.items() if lacking & set(names)]

        if not lacking:
            # That test passes with the IAM API off, and a first launch would not.
            self._rest.find("iam", f"projects/{project}/serviceAccounts/{identity.email(project)}")
            return Check("permissions", "ok", f"all {len(asked)} are granted")
        needed = dict.fromkeys(roles(RUNNING) + roles(SETTING_UP))
        cure = " && ".join(grant_command(project, role) for role in needed)
        names = ", ".join(sorted(lacking))
        if roles(RUNNING):
            return Check("permissions", "failed", f"the login lacks {names}", cure)
        detail = f"unless someone else has launched here before, the login also needs {names}"
        return Check("permissions", "warning", detail, cure)

    def _network(self, region: str) -> Check:
        try:
            subnet = subnets.find(self._rest, self._settings.subnet, region)
        except NotOffered as error:
            cure = subnets.LIST if self._settings.subnet else subnets.CREATE_DEFAULT
            project = self._rest.login.project
            return Check("network", "failed", str(error), cure.format(project=project))
        return Check("network", "ok", f"{subnet.path}, SSH from {self._settings.ssh_cidr}")

    def _bucket(self, region: str) -> Check:
        name = buckets.own_name(self._rest.login.project, region)
        bucket = buckets.find_own(self._rest, region)
        if bucket is None:
            return Check("bucket", "ok", f"the first launch creates gs://{name}")
        if buckets.keeps_deleted(bucket):
            warning = buckets.soft_delete_warning(name)
            return Check("bucket", "warning", warning, buckets.soft_delete_cure(name))
        return Check("bucket", "ok", f"gs://{name}")

    def _quota(self, need: Need) -> Check:
        """Fails only on the project-wide quota: regions' listings leave the newest GPUs out."""
        project, offers = self._rest.login.project, self._catalog.offers(need)
        overall = quotas.listed(self._rest, None).get(quotas.ALL_GPUS)
        smallest = min(offers, key=lambda offer: offer.gpu_count)
        if smallest.gpu_count == 0:
            return Check("quota", "ok", "no GPU is needed")
        if overall and not overall.fits(smallest.gpu_count):
            cure = overall.request(project, shapes()[smallest.instance_type], smallest.gpu_count)
            never = overall.limit < smallest.gpu_count
            detail = _shortage(overall, smallest)
            return Check("quota", "failed" if never else "warning", detail, cure)

        listings = {name: quotas.listed(self._rest, name) for name in {o.region for o in offers}}
        short: list[tuple[quotas.Quota, Offer]] = []
        for offer in offers:
            shape = shapes()[offer.instance_type]
            quota = quotas.regional_gpus(listings[offer.region], shape, offer.market)
            if quota and quota.fits(offer.gpu_count):
                return Check("quota", "ok", _standing(quota))
            if quota:
                short.append((quota, offer))
        quota, offer = (
            short[0] if short else (quotas.Quota(quotas.BY_FAMILY, offers[0].region, 0), offers[0])
        )
        detail = _shortage(quota, offer) if short else f"GCP does not list the {offer.gpu} quota"
        cure = quota.request(project, shapes()[offer.instance_type], offer.gpu_count)
        return Check("quota", "warning", detail, cure)


def _standing(quota: quotas.Quota) -> str:
    return f"{quota.metric} {quota.where} is {quota.limit:g}, with {quota.usage:g} in use"


def _shortage(quota: quotas.Quota, offer: Offer) -> str:
    return f"{_standing(quota)}; {offer.market} {offer.instance_type} needs {offer.gpu_count}"

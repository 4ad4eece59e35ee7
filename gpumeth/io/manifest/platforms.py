"""The supported platforms and the URLs of their manifests."""

from dataclasses import dataclass

import pandas as pd

from gpumeth.errors import GpumethError
from gpumeth.io.delimited import normalize_column_name
from gpumeth.io.manifest.published_files import PublishedFile

_ILLUMINA_WEBDATA_URL = "https://webdata.illumina.com/downloads/productfiles/"
_ILLUMINA_SUPPORT_URL = (
    "https://support.illumina.com/content/dam/illumina-support/documents/downloads/productfiles/"
)
_SESAME_URL = "https://github.com/zhou-lab/InfiniumAnnotation/raw/v8.7/"
# From each platform's SHA256SUMS. A second digest is the file of v8.1, which mirrors may hold.
_SESAME_SHA256 = {
    "HM27.ordering.tsv.gz": (
        "459ac2ff896f962a72ad0c95f4fb080c8dd2a246c96b81c6221c38fbf5580f5a",
        "5efacd18ea2d68fcaea11be183c2b3ea8eee22b5253ded032cb4799ee2c5e1b3",
    ),
    "HM450.ordering.tsv.gz": (
        "e659fe9983df66a20eacff97b98dd08e225963cead5d512d11d6c38a7e9136f6",
        "e5106a34e970f61b36fc70661239c4a1176c816f13af6a5dde61db9b2af9ae44",
    ),
    "EPIC.ordering.tsv.gz": (
        "e54769206e73cd5e7b320b0e0a1cbef946217ebb1e41ac9046ddf57ef140de7f",
        "a55f9587ec0228406bb731a56bebb54bbde7f898d53c2afcfdd50b1b3e950d01",
    ),
    "EPICv2.ordering.tsv.gz": ("52f8c45dc9d90c59367e020489a295b4b0c4f434e20930c44fe6cc079ba2de7d",),
    "MSA.ordering.tsv.gz": (
        "ba15c89211371eb98fe01fa36bc585ca0c51070b747652acd320f80d09fcf76a",
        "f89fa5ff525b4fd08b9c24303eabf8dc697fadbd4f35a1b606d19e4fb2199b2c",
    ),
    "MM285.ordering.tsv.gz": ("6d199c9f5363ed00536f77165847f76bfe3ff7aac4fef1b409a4754f54dc1a6d",),
    "Mammal40.ordering.tsv.gz": (
        "45a6133ddc4aa2201d40d4b56257f860e22187c17d8511d9ac2ab417e2d60a77",
    ),
    "HM27.hg38.coord.tsv.gz": ("c3a722258116011af07e35e072c97676236df8d53eb73d54c89bc092c8f13f9f",),
    "HM450.hg38.coord.tsv.gz": (
        "bedd968a41a2f287e18d94c86f34d46fd640086bd3c43639bd0a878ea64f3a40",
    ),
    "EPIC.hg38.coord.tsv.gz": ("08904e7dd06f0df739951eec6b672723021f2a25d704ead436145eff650703e7",),
    "EPICv2.hg38.coord.tsv.gz": (
        "6c2213eff46a14a1cb414f60b2f12ec25bfce949c2419498a919c316aa9be12e",
    ),
    "MSA.hg38.coord.tsv.gz": ("08f4c9a307cbbc271007c6d1318435df9877d04cd46a3f9a8e2c80d6529227fc",),
    "MM285.mm10.coord.tsv.gz": (
        "5e47aa327e69cdb7b360c975b7b9ddb38fa5c31059c30aabbb882370f298b4fa",
    ),
    "Mammal40.hg38.coord.tsv.gz": (
        "f423afb64542256a4693f67ef9b5c36342354ec34e92aec001b493ffd9a1d8a7",
    ),
}
_GEO_NUMBERS = {
    "HM27": (8490,),
    "HM450": (13534, 16304, 18809),
    "EPIC": (21145, 23976, 29753),
    "EPICv2": (33022,),
    "MSA": (34394,),
    "MM285": (30650, 31950, 32685, 35806),
    "Mammal40": (28271,),
}


@dataclass(frozen=True)
class Platform:
    name: str
    aliases: tuple[str, ...]
    probe_count: int
    address_counts: range  # of its IDAT files; only a hint for matching by address
    marker_probe_id: str
    genome: str  # of Illumina's manifest
    illumina_urls: tuple[str, ...]
    sesame_genome: str = "hg38"

    @property
    def geo_accessions(self) -> list[str]:
        return [f"GPL{number}" for number in _GEO_NUMBERS[self.name]]

    @property
    def illumina_files(self) -> list[PublishedFile]:
        """Alternative locations of Illumina's manifest, in order of preference."""
        return [PublishedFile(url) for url in self.illumina_urls]

    @property
    def sesame_files(self) -> list[PublishedFile]:
        """SeSAMe's ordering file and the coordinate file that is aligned with it."""
        names = f"{self.name}.ordering.tsv.gz", f"{self.name}.{self.sesame_genome}.coord.tsv.gz"
        return [PublishedFile(f"{_SESAME_URL}{self.name}/{n}", _SESAME_SHA256[n]) for n in names]


PLATFORMS = (
    Platform(
        "HM27",
        ("27k",),
        27_578,
        range(55_200, 55_401),
        "cg00000292",
        "hg18",
        (
            "https://ftp.ncbi.nlm.nih.gov/geo/platforms/GPL8nnn/GPL8490/suppl/"
            "GPL8490_HumanMethylation27_270596_v.1.2.csv.gz",
        ),
    ),
    Platform(
        "HM450",
        ("450k",),
        485_577,
        range(621_000, 623_001),
        "cg00000029",
        "hg19",
        (_ILLUMINA_WEBDATA_URL + "humanmethylation450/humanmethylation450_15017482_v1-2.csv",),
    ),
    Platform(
        "EPIC",
        ("epicv1", "850k"),
        865_918,
        range(1_005_000, 1_056_001),
        "cg00000029",
        "hg19",
        (
            _ILLUMINA_WEBDATA_URL
            + "methylationEPIC/infinium-methylationepic-v-1-0-b5-manifest-file-csv.zip",
        ),
    ),
    Platform(
        "EPICv2",
        ("935k",),
        937_055,
        range(1_060_000, 1_108_001),
        "cg25324105_BC11",
        "hg38",
        (
            _ILLUMINA_SUPPORT_URL
            + "methylationepic/InfiniumMethylationEPICv2.0ProductFiles(ZIPFormat).zip",
            _ILLUMINA_SUPPORT_URL + "methylationepic/MethylationEPIC_v2%20Files.zip",
        ),
    ),
    Platform(
        "MSA",
        (),
        281_798,
        range(384_400, 384_601),
        "cg00000109_BC21",
        "hg38",
        (_ILLUMINA_SUPPORT_URL + "infiniummethylationscreening/MSA-48v1-0_20102838_A1.csv",),
    ),
    Platform(
        "MM285",
        ("mouse",),
        287_050,
        range(315_000, 362_001),
        "cg00101675_BC21",
        "mm10",
        (
            _ILLUMINA_SUPPORT_URL
            + "mouse-methylation/infinium-mouse-methylation-manifest-file-csv.zip",
        ),
        "mm10",
    ),
    Platform("Mammal40", ("mammal",), 37_554, range(41_000, 41_401), "cg00000165", "hg38", ()),
)
PLATFORM_NAMES = ", ".join(platform.name for platform in PLATFORMS)
_PLATFORMS_BY_GPL = {gpl: platform for platform in PLATFORMS for gpl in platform.geo_accessions}


def find_platform(name: str) -> Platform | None:
    normalized_name = normalize_column_name(name)
    return next((p for p in PLATFORMS if normalized_name in (p.name.lower(), *p.aliases)), None)


def find_platform_by_gpl(accession: str) -> Platform | None:
    return _PLATFORMS_BY_GPL.get(accession)


def find_platform_by_address_count(address_count: int) -> Platform | None:
    return next((p for p in PLATFORMS if address_count in p.address_counts), None)


def get_platform(name: str) -> Platform:
    platform = find_platform(name)
    if platform is None:
        raise GpumethError(
            f"There is no platform {name!r}. Choose from {PLATFORM_NAMES}, or give --manifest FILE."
        )
    return platform


def find_platform_by_probe_ids(probe_ids: pd.Index) -> Platform | None:
    """Return the platform of a complete probe list. Revisions differ in size by a few per cent."""
    candidates = (p for p in PLATFORMS if abs(len(probe_ids) / p.probe_count - 1) < 0.04)
    return next((p for p in candidates if (probe_ids == p.marker_probe_id).any()), None)

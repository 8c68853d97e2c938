"""The CRS of a LAS header, which is stored as either WKT or GeoTIFF keys."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from laspy import LasHeader
from laspy.header import Version
from laspy.vlrs.known import GeoKeyDirectoryVlr, WktCoordinateSystemVlr

from pointup.crs import convert_to_wkt1

if TYPE_CHECKING:
    from pyproj import CRS

Keys = dict[int, Any]
Unit = tuple[str, float]  # name and length in meters

# GeoTIFF key identifiers.
MODEL_TYPE, CITATION = 1024, 1026
GEOGRAPHIC_CRS, DATUM, ELLIPSOID, SEMI_MAJOR_AXIS, SEMI_MINOR_AXIS, INVERSE_FLATTENING = (
    2048,
    2050,
    2056,
    2057,
    2058,
    2059,
)
PROJECTED_CRS, PROJECTED_CITATION, PROJECTION, METHOD, LINEAR_UNIT, LINEAR_UNIT_SIZE = range(3072, 3078)
VERTICAL_CRS, VERTICAL_DATUM, VERTICAL_UNIT = 4096, 4098, 4099
DOUBLES_RECORD, ASCII_RECORD = 34736, 34737
PROJECTED_MODEL, USER_DEFINED = 1, 32767

# The keys that can hold each PROJ parameter, in order of preference. Writers mix them freely.
PARAMETER_KEYS = {
    "lat_0": (3081, 3085, 3089),
    "lon_0": (3095, 3080, 3084, 3088),
    "lonc": (3080, 3084, 3088),
    "lat_1": (3078, 3081),
    "lat_2": (3079,),
    "lat_ts": (3078,),
    "k_0": (3092, 3093),
    "alpha": (3094,),
    "gamma": (3096,),
    "x_0": (3082, 3090, 3086),
    "y_0": (3083, 3091, 3087),
}
# Each projection method as a PROJ name, with its parameters besides the false easting and northing.
METHODS = {
    1: ("tmerc", "lat_0 lon_0 k_0"),
    3: ("omerc +no_uoff", "lat_0 lonc alpha gamma k_0"),
    7: ("merc", "lon_0 lat_ts k_0"),
    8: ("lcc", "lat_0 lon_0 lat_1 lat_2"),
    9: ("lcc", "lat_0 lon_0 lat_1 k_0"),
    10: ("laea", "lat_0 lon_0"),
    11: ("aea", "lat_0 lon_0 lat_1 lat_2"),
    12: ("aeqd", "lat_0 lon_0"),
    13: ("eqdc", "lat_0 lon_0 lat_1 lat_2"),
    14: ("stere", "lat_0 lon_0 k_0"),
    15: ("stere", "lat_0 lon_0 k_0"),
    16: ("sterea", "lat_0 lon_0 k_0"),
    17: ("eqc", "lat_0 lon_0 lat_ts"),
    18: ("cass", "lat_0 lon_0"),
    21: ("ortho", "lat_0 lon_0"),
    22: ("poly", "lat_0 lon_0"),
    24: ("sinu", "lon_0"),
    26: ("nzmg", "lat_0 lon_0"),
    9815: ("omerc", "lat_0 lonc alpha gamma k_0"),
}
POLAR_STEREOGRAPHIC = 15


def read_crs(header: LasHeader) -> str | None:
    """Return the CRS as WKT, from the record that the header's WKT bit selects, or else from the other."""
    vlrs = [*header.vlrs, *(header.evlrs or ())]
    wkt = next(
        (str(vlr.string) for vlr in vlrs if isinstance(vlr, WktCoordinateSystemVlr) and "[" in vlr.string),
        None,
    )
    if wkt and header.global_encoding.wkt:
        return wkt
    keys_wkt = _parse_keys(keys) if (keys := _read_keys(vlrs)) else None
    return wkt if wkt and (not keys_wkt or "LOCAL_CS" in keys_wkt) else keys_wkt


def set_crs(header: LasHeader, crs: str | None, notes: list[str]) -> None:
    """Make `header` hold `crs`. Its records are kept if they already do so in a form that LAS allows."""
    wkt = crs and convert_to_wkt1(crs)
    if read_crs(header) == wkt:
        # laspy counts the zeros that end some directories as a key, and PDAL then rejects the CRS.
        for directory in header.vlrs.get("GeoKeyDirectoryVlr"):
            directory.geo_keys = [key for key in directory.geo_keys if key.id]
            directory.geo_keys_header.number_of_keys = len(directory.geo_keys)
        return
    for vlrs in (header.vlrs, header.evlrs or []):
        vlrs[:] = [vlr for vlr in vlrs if vlr.user_id not in ("LASF_Projection", "liblas")]
    if not wkt:
        return
    if header.version.minor < 4:
        import pyproj

        system = pyproj.CRS(wkt)
        if not system.is_compound and (code := system.to_epsg()):
            header.add_crs(pyproj.CRS(code))
            return
        notes.append(f"LAS {header.version} is written as 1.4, to store the CRS as WKT")
        header.version = Version(1, 4)
    header.vlrs.append(WktCoordinateSystemVlr(wkt))
    header.global_encoding.wkt = True


def _read_keys(vlrs: list[Any]) -> Keys:
    """Read each GeoTIFF key's value: an integer, or a float or string from the record that it refers to."""
    records = {vlr.record_id: vlr.record_data_bytes() for vlr in vlrs if vlr.user_id == "LASF_Projection"}
    doubles = records.get(DOUBLES_RECORD, b"")
    keys: Keys = {}
    for key in (key for vlr in vlrs if isinstance(vlr, GeoKeyDirectoryVlr) for key in vlr.geo_keys):
        if key.tiff_tag_location == ASCII_RECORD:
            keys[key.id] = records.get(ASCII_RECORD, b"")[key.value_offset :][: key.count].decode("latin-1")
        elif key.tiff_tag_location == DOUBLES_RECORD and 8 * key.value_offset + 8 <= len(doubles):
            keys[key.id] = float(np.frombuffer(doubles, "<f8", 1, 8 * key.value_offset)[0])
        elif key.tiff_tag_location == 0 and key.value_offset not in (0, USER_DEFINED):
            keys[key.id] = key.value_offset
    return keys


def _parse_keys(keys: Keys) -> str | None:
    from pyproj.exceptions import CRSError

    size = keys.get(LINEAR_UNIT_SIZE)
    unit = _find_unit(keys.get(LINEAR_UNIT)) or (("unknown", size) if size else None)
    vertical_unit = _find_unit(keys.get(VERTICAL_UNIT))
    name, wkt = "unknown", None
    with suppress(CRSError, KeyError):
        is_projected = keys.get(MODEL_TYPE) == PROJECTED_MODEL or {PROJECTED_CRS, PROJECTION, METHOD} & set(
            keys
        )
        system = _build_projected_crs(keys, unit) if is_projected else _build_geographic_crs(keys)
        name, wkt = system.name.replace('"', ""), convert_to_wkt1(system.to_wkt())
        if system.is_compound or system.is_geocentric:
            return wkt
    if not wkt and unit and vertical_unit and unit != vertical_unit:  # the units alone still matter
        wkt = f'LOCAL_CS["unknown",LOCAL_DATUM["unknown",0],UNIT["{unit[0]}",{unit[1]}]]'
    vertical_wkt = _build_vertical_wkt(keys, vertical_unit)
    return f'COMPD_CS["{name}",{wkt},{vertical_wkt}]' if wkt and vertical_wkt else wkt


def _build_projected_crs(keys: Keys, unit: Unit | None) -> "CRS":
    from pyproj.crs import CRS, CoordinateOperation, ProjectedCRS  # type: ignore[attr-defined]

    citation = str(keys.get(PROJECTED_CITATION) or keys.get(CITATION) or "unknown")
    if PROJECTED_CRS in keys:
        return _replace_unit(CRS.from_epsg(keys[PROJECTED_CRS]), unit)
    if PROJECTION in keys:
        conversion: Any = CoordinateOperation.from_epsg(keys[PROJECTION])
    elif METHOD in keys:
        conversion = CRS(_format_proj_string(keys, unit[1] if unit else 1)).coordinate_operation
    else:  # ArcGIS puts WKT in the citation
        return CRS(citation.partition("ESRI PE String = ")[2].rstrip("|\0"))
    name = re.split(r"[|\0]", citation)[0] or "unknown"
    return _replace_unit(ProjectedCRS(conversion, name, geodetic_crs=_build_geographic_crs(keys)), unit)


def _format_proj_string(keys: Keys, meters_per_unit: float) -> str:
    projection, names = METHODS[keys[METHOD]]
    parameters = {}
    for name in (*names.split(), "x_0", "y_0"):
        if values := [keys[key] for key in PARAMETER_KEYS[name] if key in keys]:
            parameters[name] = values[0] * (meters_per_unit if name in ("x_0", "y_0") else 1)
    if keys[METHOD] == POLAR_STEREOGRAPHIC and abs(latitude := parameters.get("lat_0", 90)) != 90:
        parameters |= {"lat_0": np.copysign(90, latitude), "lat_ts": latitude}  # the latitude of true scale
    if "lat_ts" in parameters:
        parameters.pop("k_0", None)
    return f"+proj={projection} " + " ".join(f"+{name}={value}" for name, value in parameters.items())


def _build_geographic_crs(keys: Keys) -> "CRS":
    from pyproj.crs import CRS, Datum, Ellipsoid, GeographicCRS  # type: ignore[attr-defined]
    from pyproj.crs.datum import CustomDatum, CustomEllipsoid

    if GEOGRAPHIC_CRS in keys:
        return CRS.from_epsg(keys[GEOGRAPHIC_CRS])
    if DATUM in keys:
        return GeographicCRS("unknown", Datum.from_epsg(keys[DATUM]))
    if ELLIPSOID in keys:
        ellipsoid = Ellipsoid.from_epsg(keys[ELLIPSOID])
    elif keys.get(INVERSE_FLATTENING):
        ellipsoid = CustomEllipsoid("unknown", keys[SEMI_MAJOR_AXIS], keys[INVERSE_FLATTENING])
    else:
        semi_major_axis = keys[SEMI_MAJOR_AXIS]
        ellipsoid = CustomEllipsoid(
            "unknown", semi_major_axis, semi_minor_axis=keys.get(SEMI_MINOR_AXIS, semi_major_axis)
        )
    return GeographicCRS("unknown", CustomDatum("unknown", ellipsoid))


def _build_vertical_wkt(keys: Keys, unit: Unit | None) -> str | None:
    from pyproj.crs import CRS, Datum, VerticalCRS  # type: ignore[attr-defined]
    from pyproj.exceptions import CRSError

    with suppress(CRSError):
        if (system := CRS.from_epsg(keys.get(VERTICAL_CRS, 0))).is_vertical:
            return _replace_unit(system, unit).to_wkt("WKT1_GDAL")
    with suppress(CRSError):  # GeoTIFF 1.0 has the datum's code in the key of the CRS
        datum = Datum.from_epsg(keys.get(VERTICAL_DATUM) or keys.get(VERTICAL_CRS, 0))
        return _replace_unit(VerticalCRS(datum.name, datum), unit).to_wkt("WKT1_GDAL")
    return unit and f'VERT_CS["height",VERT_DATUM["unknown",2005],UNIT["{unit[0]}",{unit[1]}],AXIS["Up",UP]]'


def _replace_unit(system: "CRS", unit: Unit | None) -> "CRS":
    """Give the axes of `system` a `unit`. Surveys in feet often name a metric CRS, and the unit apart."""
    from pyproj import CRS

    if not unit or system.is_compound or system.is_geographic:
        return system
    if np.isclose(system.axis_info[0].unit_conversion_factor, unit[1], rtol=1e-9, atol=0):
        return system
    definition = system.to_json_dict()
    definition.pop("id", None)  # the EPSG code implies the old unit
    for axis in definition["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "LinearUnit", "name": unit[0], "conversion_factor": unit[1]}
    return CRS.from_json_dict(definition)


def _find_unit(code: int | None) -> Unit | None:
    from pyproj.database import get_units_map

    units = get_units_map("EPSG", "linear").values() if code else ()
    return next(((unit.name, unit.conv_factor) for unit in units if unit.code == str(code)), None)

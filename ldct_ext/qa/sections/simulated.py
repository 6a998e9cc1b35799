"""The report on the simulated phantom."""

from ldct_ext.qa import simulated as setup
from ldct_ext.qa import tolerances
from ldct_ext.qa.sections.cells import PAIRS_NOTE, arrow, lines, noise_cells, triptych, window_words
from ldct_ext.qa.simulated import EDGES, MATERIALS, SimulatedResult
from ldct_ext.reports.document import Chart, Check, Pictures, Section, Table
from ldct_ext.reports.pictures import SOFT_TISSUE


def simulated_section(results: list[SimulatedResult], slices: int) -> Section:
    doses = {f"{result.dose:.0%} dose": result for result in results}
    facts = {
        "Phantom": f"a water cylinder {2 * setup.WATER_MM:g} mm across, with rods of {2 * setup.ROD_MM:g} mm",
        "Slices": f"{slices} of {setup.SLICE_MM:g} mm, with pixels of {setup.SPACING_MM:g} mm and a soft kernel",
        "Noise at full dose": f"{setup.FULL_DOSE_NOISE_HU:g} HU",
    }
    conclusions = [
        "These figures are simulated, and are not your scanner's. They flatter the shipped weights, which were trained "
        "on the same simulator's noise. --scan and --phantom test your own scans."
    ]
    edges = {f"{MATERIALS[rod]} HU rod at {dose}": (each, rod) for dose, each in doses.items() for rod in EDGES}
    lowest, last = list(doses.items())[-1]
    spectra = {dose: lines(noise.spectrum for noise in each.noise) for dose, each in doses.items()}
    parts: list[Table | Pictures | Chart] = [
        *_tables(doses),
        Chart("Simulated: noise power spectra", "HU² mm²", spectra),
        Chart("Simulated: task transfer functions", "TTF", {n: lines(r.ttf[rod]) for n, (r, rod) in edges.items()}),
        Pictures(f"Simulated, {window_words(SOFT_TISSUE)}", triptych(last.example, SOFT_TISSUE, lowest)),
    ]
    return Section("Simulated phantom", facts, conclusions, _checks(doses), parts)


def _checks(doses: dict[str, SimulatedResult]) -> list[Check]:
    # The input's air is clipped, so a denoiser is judged by the nearer of its input and the truth.
    shifts = {
        f"{rod} at {dose}": min(hu.output - hu.input, hu.output - MATERIALS[rod], key=abs)
        for dose, result in doses.items()
        for rod, hu in result.ct_number_hu.items()
    }
    sharpness = {
        f"{MATERIALS[rod]} HU rod at {dose}": result.ttf50[rod].output / result.ttf50[rod].input
        for dose, result in doses.items()
        for rod in EDGES[1:]
    }
    return [
        *tolerances.noise_checks({dose: result.noise for dose, result in doses.items()}),
        tolerances.shift_check(shifts, tolerances.MOST_ROD_SHIFT_HU),
        tolerances.sharpness_check(sharpness),
        tolerances.detectability_check({dose: result.gain for dose, result in doses.items()}),
        tolerances.spots_check({dose: result.new_spots_per_dm2 for dose, result in doses.items()}),
    ]


def _tables(doses: dict[str, SimulatedResult]) -> list[Table]:
    noise, detectability, sharpness, spots = [], [], [], []
    for dose, each in doses.items():
        row = {"Dose": dose}
        noise.append(row | noise_cells(each.noise))
        detectability.append(row | {"d'": arrow(each.d_prime, ".2f"), "AUC": arrow(each.auc, ".3f")})
        sharpness.append(row | {f"{MATERIALS[rod]} HU rod": arrow(each.ttf50[rod], ".3f") for rod in EDGES})
        spots.append(row | {"Spots": arrow(each.spots_per_dm2, ".1f"), "New spots": f"{each.new_spots_per_dm2:.1f}"})
    ct_numbers = [
        {"Rod": rod, "True": str(hu)} | {dose: arrow(each.ct_number_hu[rod], "z.1f") for dose, each in doses.items()}
        for rod, hu in MATERIALS.items()
    ]
    return [
        Table("Simulated: noise and texture", noise, PAIRS_NOTE),
        Table(
            f"Simulated: per-slice detectability of a {setup.LESION_MM:g} mm, {setup.LESION_HU:g} HU rod",
            detectability,
            f"A channelised Hotelling observer looks at {len(setup.SITES)} known places in each slice. Intervals are "
            "95%.",
        ),
        Table(
            "Simulated: TTF50 (/mm)",
            sharpness,
            "The frequency at which a rod's edge is down to a half. Higher is sharper. The faintest rod is not judged: "
            "its edge is within the noise, where denoisers soften edges most.",
        ),
        Table(
            "Simulated: CT numbers (HU)",
            ct_numbers,
            "The input's air reads high, because noise is clipped at -1024 HU as most scanners clip it.",
            printed=False,
        ),
        Table(
            "Simulated: spots where there is nothing, in 100 cm²",
            spots,
            f"Bright or dark spots in plain water whose mean over {setup.SPOT_MM:g} mm reaches {setup.SPOT_HU:g} HU. A "
            "new spot had under half of that in the input.",
            printed=False,
        ),
    ]

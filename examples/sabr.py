"""A model of your own: lognormal SABR, dF = alpha F dW and d alpha = nu alpha dZ with correlation rho."""

from dataclasses import dataclass

import numpy as np

import simcal as sc


@dataclass(frozen=True)
class Sabr(sc.Model):
    alpha: float = sc.parameter(low=0.001, high=5.0, start=0.2)
    nu: float = sc.parameter(low=0.0, high=4.0, start=0.5)
    rho: float = sc.parameter(low=-0.99, high=0.99, start=-0.5)

    def implied_vol(self, expiry, moneyness):
        """Hagan, Kumar, Lesniewski and Woodward, "Managing smile risk" (2002), with beta = 1."""
        alpha, nu, rho = self.alpha, self.nu, self.rho
        z = -nu / alpha * np.log(moneyness)
        z = np.where(abs(z) < 1e-7, 1e-7, z)  # z / x tends to 1
        x = np.log((np.sqrt(1 + z * (z - 2 * rho)) + z - rho) / (1 - rho))
        return z / x * (alpha * (1 + expiry * (rho * nu * alpha / 4 + (2 - 3 * rho**2) * nu**2 / 24)))

    def step(self, dt, spot_normal, own_normal):
        vol_normal = self.rho * spot_normal + np.sqrt(1 - self.rho**2) * own_normal
        move, vol_move = self.alpha * np.sqrt(dt), self.nu * np.sqrt(dt)
        alpha = self.alpha * np.exp(vol_move * vol_normal - vol_move**2 / 2)
        return move * spot_normal - move**2 / 2, {"alpha": alpha}


if __name__ == "__main__":
    world = Sabr(alpha=0.2, nu=0.6, rho=-0.6)
    sc.check_model(world)
    run = sc.simulate(world, times=[0.5, 1.0], paths=200, calibrator=sc.Solver(Sabr))
    print(sc.fitted_model(run.isel(path=0, time=-1).compute()))

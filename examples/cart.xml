<mujoco model="cart">
  <option timestep="0.1"/>
  <worldbody>
    <body>
      <joint name="rail" type="slide" axis="1 0 0"/>
      <geom type="box" size="0.1 0.1 0.1" mass="1"/>
    </body>
  </worldbody>
  <actuator>
    <motor joint="rail" gear="3" ctrlrange="-1 1"/>
  </actuator>
</mujoco>
